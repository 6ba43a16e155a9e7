"""Matrix products on weights packed once for the CPU, which at a block's size are several times faster."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.devices import has_fast_bfloat16
from redraft.kernels.quantization import GROUP, Mode, hadamard, quantize_rows, row_slices, spread

Product = Callable[[Tensor], Tensor]

CPU = torch.device("cpu")


def has_fbgemm() -> bool:
    """Which also says that this is an x86 CPU with AVX2."""
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def pack(
    weight: Tensor, bias: Tensor | None, mode: Mode | None = None, float32_output: bool = False
) -> Product | None:
    """x -> x @ weight.T + bias by the fastest route, if there is one. Without a mode, precision is kept."""
    if mode:
        return (_int4 if mode == "int4" else _int8)(weight, bias) if has_fbgemm() else None
    native = weight.dtype == torch.bfloat16 and has_fast_bfloat16(CPU) and not float32_output
    if (native or weight.dtype == torch.float32) and torch.backends.mkldnn.is_available():
        return _onednn(weight, bias)
    return _float16(weight, bias) if weight.dtype.itemsize == 2 and has_fbgemm() else None


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed, dtype = torch.ops.mkldnn._reorder_linear_weight(weight, 32), weight.dtype
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x.to(dtype), packed, bias, "none", [], "")


def _float16(weight: Tensor, bias: Tensor | None) -> Product:
    """FBGEMM: float16 weights, float32 arithmetic."""
    prepack = torch.ops.quantized.linear_prepack_fp16
    linear = torch.ops.quantized.linear_dynamic_fp16.default.op  # `.op` skips a slow search of the arguments
    slices = [prepack(weight[rows].float(), None) for rows in row_slices(weight)]
    return lambda x: _joined([linear(x.float(), packed) for packed in slices], bias)


def _int8(weight: Tensor, bias: Tensor | None) -> Product:
    """Activations are quantised too, each row by its own scale, so that none depends on its batch."""
    codes, scales, _ = quantize_rows(weight, "int8", _spread)
    packed = torch.ops.onednn.qlinear_prepack(codes, [32, codes.shape[1]])
    linear, no_offsets = torch.ops.onednn.qlinear_pointwise.default, _zeros(len(codes))
    # Without VNNI, pairs of products are summed in 16 bits, which only 7-bit activations cannot overflow.
    zero = 128 if torch.cpu._is_vnni_supported() else 64

    def product(x: Tensor) -> Tensor:
        x = _spread(x.float())
        step = x.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-20).div_(zero - 1)
        levels = x.div_(step).add_(zero + 0.5).to(torch.uint8)
        y = linear(levels, 1.0, zero, packed, scales, no_offsets, None, 1.0, 0, torch.float32, "none", [], "")
        return _joined([y.mul_(step)], bias)

    return product


def _int4(weight: Tensor, bias: Tensor | None) -> Product:
    slices = []
    for rows in row_slices(weight):
        part = weight[rows]
        quantized = quantize_rows(F.pad(part, (0, 0, 0, -len(part) % 16)), "int4", _spread)
        assert quantized.offsets is not None
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(
            quantized.unpacked_codes().flatten(1).int(), 1
        )
        middles = quantized.offsets.float() + 8 * quantized.scales.float()  # this kernel counts codes from 8
        lines = torch.stack([quantized.scales.T, middles.T.bfloat16()], dim=-1).contiguous()
        slices.append((packed, lines, len(part)))
    linear = torch.ops.aten._weight_int4pack_mm_for_cpu.default

    def product(x: Tensor) -> Tensor:
        x = _spread(x.float()).bfloat16()
        return _joined([linear(x, packed, GROUP, lines)[:, :width] for packed, lines, width in slices], bias)

    return product


def _spread(x: Tensor) -> Tensor:
    return spread(x, _packed_hadamard())


@cache
def _packed_hadamard() -> Product:
    return _float16(hadamard(CPU, torch.float16), None)


def _joined(slices: list[Tensor], bias: Tensor | None) -> Tensor:
    y = torch.cat(slices, dim=-1) if len(slices) > 1 else slices[0]
    return y if bias is None else y.add_(bias)


@cache
def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int64)

"""Matrix products on weights packed once for the CPU, which at a block's size are several times faster."""

from collections.abc import Callable

import torch
from torch import Tensor

from redraft.devices import has_fast_bfloat16

Product = Callable[[Tensor], Tensor]

CPU = torch.device("cpu")
PACK_ELEMENTS = 2**24


def has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def pack(weight: Tensor, bias: Tensor | None, float32_output: bool = False) -> Product | None:
    """x -> x @ weight.T + bias, by the fastest route that keeps the weights' precision, if there is one."""
    native = weight.dtype == torch.bfloat16 and has_fast_bfloat16(CPU) and not float32_output
    if (native or weight.dtype == torch.float32) and torch.backends.mkldnn.is_available():
        return _onednn(weight, bias)
    if weight.dtype.itemsize == 2 and has_fbgemm():
        return _fbgemm(weight, bias)
    return None


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed, dtype = torch.ops.mkldnn._reorder_linear_weight(weight, 32), weight.dtype
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x.to(dtype), packed, bias, "none", [], "")


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    """Float16 weights, float32 arithmetic. Packing wants float32, so large weights go a slice at a time."""
    rows = max(PACK_ELEMENTS // weight.shape[1], 1)
    prepack, linear = torch.ops.quantized.linear_prepack_fp16, torch.ops.quantized.linear_dynamic_fp16.default
    slices = [
        prepack(
            weight[start : start + rows].float(), None if bias is None else bias[start : start + rows].float()
        )
        for start in range(0, len(weight), rows)
    ]
    if len(slices) == 1:
        return lambda x: linear(x.float(), slices[0])
    return lambda x: torch.cat([linear(x.float(), packed) for packed in slices], dim=-1)

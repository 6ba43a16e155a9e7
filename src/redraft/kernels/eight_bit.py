"""Products of 8-bit activations with quantised weights, in plain PyTorch.

A GPU multiplies so in large steps, where widening each weight to 16 bits costs more than reading it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.kernels.quantization import KernelWeight, Quantized

GROUP = 128  # columns of a position that share a scale, so that an outlier coarsens only its neighbours
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}


def activation_dtype(weight: KernelWeight) -> torch.dtype | None:
    """The 8-bit type that the tensor cores can multiply this weight by, if there is one."""
    codes, scales, offsets = weight
    if codes.dtype == torch.uint8:
        return torch.int8
    if scales is None or offsets is not None:
        return None
    by_row = scales.ndim < codes.ndim
    return codes.dtype if by_row or codes.shape[-1] // scales.shape[-1] % GROUP == 0 else None


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[rows, width] codes, and [rows, groups] scales."""
    groups = F.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(dim=-1).clamp(min=1e-20) / LARGEST[dtype]
    scaled = (groups / scales[..., None]).flatten(1)[:, : x.shape[1]]
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype).contiguous(), scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * scales.repeat_interleave(GROUP, dim=1)[:, : codes.shape[1]]


def as_multiplied(weight: Quantized) -> Tensor:
    """In float32. 4-bit weights are first rounded to int8, with a scale for each row, in steps of 1 / 256."""
    if weight.bits == 8 or weight.offsets is None:
        return weight.dequantize()
    scales, offsets = weight.scales.float(), weight.offsets.float()
    reach = torch.maximum(offsets.abs(), (offsets + 15 * scales).abs())
    step = reach.amax(dim=-1, keepdim=True).clamp(min=1e-20) / 127
    slopes, bases = (scales * (256 / step) + 0.5).floor(), (offsets * (256 / step) + 128.5 * 256).floor()
    return ((Quantized(weight.codes, slopes, bases).dequantize() / 256).floor() - 128) * step

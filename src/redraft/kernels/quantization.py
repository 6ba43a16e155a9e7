"""The encodings of weights that the kernels can multiply, in plain PyTorch."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Mode = Literal["int8", "fp8", "int4"]

GROUP = 64
SMALLEST_GROUP = 16
# Where the search for a group's line starts: by how many steps it falls short of its least and its greatest.
CLIPPINGS = ((0, 0), (0, 0.6), (0.6, 0), (0.6, 0.6))
SLICE_ELEMENTS = 2**24
CACHED_ELEMENTS = 2**19
# The fields of `Quantized`. Unquantised weights are their own codes, with no scales.
KernelWeight = tuple[Tensor, Tensor | None, Tensor | None]


class Quantized(NamedTuple):
    """A matrix, or a stack of them, as codes * scales (+ offsets).

    Codes are int8, E4M3, or 4-bit in uint8: of each run of GROUP columns, byte j holds the codes j (low)
    and j + GROUP / 2 (high). Scales are [rows], or [rows, groups] for equal groups of columns, whose size is
    a multiple of SMALLEST_GROUP.
    Offsets are shaped like scales by group, and 4-bit codes always have them.
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized(
            change(self.codes), change(self.scales), None if self.offsets is None else change(self.offsets)
        )

    def select(self, index: int | slice | tuple[int | slice, ...]) -> "Quantized":
        return self.map(lambda part: part[index])

    def unpacked_codes(self) -> Tensor:
        """One for each weight."""
        if self.bits == 8:
            return self.codes
        pairs = self.codes.unflatten(-1, (-1, GROUP // 2))
        return torch.cat([pairs & 15, pairs >> 4], dim=-1).flatten(-2)

    def dequantize(self) -> Tensor:
        codes = self.unpacked_codes().float()
        if self.scales.ndim < codes.ndim:
            return codes.mul_(self.scales[..., None])
        groups = codes.unflatten(-1, (self.scales.shape[-1], -1)).mul_(self.scales[..., None])
        return (groups if self.offsets is None else groups.add_(self.offsets[..., None])).flatten(-2)


class Encoded(NamedTuple):
    """A linear module's quantised weight, and what its inputs must go through to meet it."""

    weight: Quantized
    rotated: bool = False  # by `hadamard_rotate`
    # [columns], or [experts, columns]: the input that each column multiplies. Padding repeats some.
    column_order: Tensor | None = None

    def of_expert(self, expert: int) -> "Encoded":
        order = self.column_order
        return Encoded(self.weight.select(expert), self.rotated, None if order is None else order[expert])

    def to(self, device: torch.device) -> "Encoded":
        order = None if self.column_order is None else self.column_order.to(device)
        return Encoded(self.weight.map(lambda part: part.to(device)), self.rotated, order)


def pack_nibbles(codes: Tensor) -> Tensor:
    """The reverse of `Quantized.unpacked_codes`."""
    low, high = codes.to(torch.uint8).unflatten(-1, (-1, GROUP)).chunk(2, dim=-1)
    return (low | high << 4).flatten(-2)


def row_slices(weight: Tensor, elements: int = SLICE_ELEMENTS) -> list[slice]:
    """Converting goes through float32, so a large matrix is taken a slice at a time."""
    size = max(elements // weight.shape[1] // 64, 1) * 64
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def encode(weight: Tensor, mode: Mode, rotated: bool) -> Encoded:
    """`quantize`, perhaps after `hadamard_rotate`. A CPU is twice as fast on slices that fit its cache."""
    matrix = weight.detach().flatten(0, -2)
    wholes: list[Tensor] = []  # filled in place, since slices kept for joining would fragment the heap
    for rows in row_slices(matrix, CACHED_ELEMENTS if matrix.is_cpu else SLICE_ELEMENTS):
        values = hadamard_rotate(matrix[rows].float()) if rotated else matrix[rows]
        parts = [part for part in quantize(values, mode) if part is not None]
        wholes = wholes or [part.new_empty(len(matrix), *part.shape[1:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part
    return Encoded(Quantized(*(whole.unflatten(0, weight.shape[:-1]) for whole in wholes)), rotated)


def quantize(weight: Tensor, mode: Mode) -> Quantized:
    weight = weight.float()
    if mode == "int4":
        return _quantize_int4(weight)
    largest = 127 if mode == "int8" else torch.finfo(torch.float8_e4m3fn).max
    scales = weight.abs().amax(dim=-1).clamp(min=1e-20) / largest
    scaled = weight / scales[..., None]
    return Quantized(
        scaled.round_().to(torch.int8) if mode == "int8" else scaled.to(torch.float8_e4m3fn), scales
    )


def _quantize_int4(weight: Tensor) -> Quantized:
    groups = weight.unflatten(-1, (-1, GROUP))
    scales, offsets = fit_lines(groups)
    codes = nearest_codes(groups, scales.float(), offsets.float())
    return Quantized(pack_nibbles(codes.flatten(-2)), scales[..., 0], offsets[..., 0])


def nearest_codes(values: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    return (values - offsets).mul_(1 / scales.clamp(min=1e-20)).round_().clamp_(0, 15)


def fit_lines(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and offset of each [..., GROUP] values' 4-bit codes, as bfloat16 [..., 1]."""
    mean = groups.mean(dim=-1, keepdim=True)
    centred = groups - mean

    def refit(scales: Tensor, offsets: Tensor) -> Tensor:
        """Least squares on that line's codes: [3], a scale, an offset and the variance that they explain."""
        codes = nearest_codes(centred, scales, offsets)
        middle = codes.mean(dim=-1, keepdim=True)
        spread = codes.norm(dim=-1, keepdim=True).square_() - GROUP * middle.square()
        covariance = codes.mul_(centred).sum(dim=-1, keepdim=True)
        slope = covariance / spread.clamp(min=0.5)
        return torch.stack([slope, -slope * middle, slope * covariance])

    low, high = centred.amin(dim=-1, keepdim=True), centred.amax(dim=-1, keepdim=True)
    best = None
    for below, above in CLIPPINGS:
        step = (high - low) / (15 + below + above)
        line = refit(step, low + below * step)
        best = line if best is None else torch.where(line[2] > best[2], line, best)
    assert best is not None
    scales, offsets, _ = refit(best[0], best[1])
    return scales.bfloat16(), (offsets + mean).bfloat16()


def hadamard_rotate(x: Tensor, rotate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """A Hadamard rotation of each group of columns, which spreads outliers over their group.

    Applied to both weights and activations, it leaves their product as it was. `rotate` is a faster way
    to multiply by `hadamard`, if the caller has one.
    """
    if spare := -x.shape[-1] % GROUP:
        x = F.pad(x, (0, spare))
    groups = x.reshape(-1, GROUP)
    return (rotate(groups) if rotate else groups @ hadamard(x.device, x.dtype)).view(x.shape)


@cache
@torch.inference_mode(False)
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / GROUP**0.5).to(device, dtype)

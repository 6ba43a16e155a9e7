"""Another tool's quantised matrix, unpacked to a byte for each weight, and then arranged for the kernels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from redraft.kernels.quantization import GROUP, SMALLEST_GROUP, Encoded, Quantized, pack_nibbles
from redraft.quantization.formats.format import Part


@dataclass(frozen=True)
class Codes:
    """(codes - zeros[:, groups]) * scales[:, groups]. A stack of experts has one more leading axis."""

    codes: Tensor  # [rows, columns]: int8, E4M3, or uint8 of up to 15
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # [rows, groups]
    groups: Tensor  # [columns]: each one's group

    def __post_init__(self) -> None:
        rows, count = self.codes.shape[:-1], self.scales.shape[-1]
        if (
            self.scales.shape[:-1] != rows
            or not self.scales.is_floating_point()
            or (self.zeros is not None and self.zeros.shape != self.scales.shape)
            or self.groups.shape != self.codes.shape[-1:]
            or not 0 <= self.groups.min() <= self.groups.max() < count
        ):
            raise ValueError("its codes, scales and groups do not match")

    @classmethod
    def unsigned(
        cls, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Tensor
    ) -> "Codes":
        """Without zeros, the middle code stands for zero."""
        if bits == 4:
            return cls(codes, scales, torch.full(scales.shape, 8.0) if zeros is None else zeros, groups)
        signed = (codes ^ 128).view(torch.int8)
        return cls(signed, scales, None if zeros is None else zeros.float() - 128, groups)

    @classmethod
    def in_blocks(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, blocks: Iterable[Sequence[int]] = ()
    ) -> "Codes":
        """With a scale for the whole, each row or each block. Only `blocks` may overhang the edge."""
        *experts, rows, columns = codes.shape

        def as_grid(values: Tensor) -> Tensor:
            return values if values.ndim == codes.ndim else values.reshape(*experts, -1, 1)

        grid = as_grid(scales).shape[-2:]
        for height, width in (*blocks, (rows // grid[0], columns // grid[1])):
            if grid == (-(-rows // height), -(-columns // width)):
                by_row = torch.arange(rows) // height
                zeros = None if zeros is None else as_grid(zeros).float()[..., by_row, :]
                scales = as_grid(scales).float() if scales.is_floating_point() else scales
                return cls(codes, scales[..., by_row, :], zeros, torch.arange(columns) // width)
        raise ValueError("its scales do not divide it into blocks")

    def dequantize(self) -> Tensor:
        values = self.codes.float()
        if self.zeros is not None:
            values -= self.zeros[..., self.groups]
        return values.mul_(self.scales[..., self.groups])

    def encoded(self, part: Part) -> Encoded:
        *rows, columns = (*part, *[slice(None)] * (self.codes.ndim - len(part)))
        codes, groups, scales = self.codes[*rows, columns], self.groups[columns], self.scales[*rows].float()
        zeros = None if self.zeros is None else self.zeros[*rows].float()
        if zeros is None and scales.shape[-1] == 1:
            return Encoded(Quantized(codes, scales[..., 0]))

        nibbles = codes.dtype == torch.uint8
        order, padding = _in_whole_groups(groups, GROUP if nibbles else SMALLEST_GROUP)
        if order is not None:
            groups, as_bytes = groups[order], codes.view(torch.int8)[..., order]
            as_bytes[..., padding] = 0 if zeros is None else zeros[..., groups[padding]].to(torch.int8)
            codes = as_bytes.view(codes.dtype)
        # The kernels' groups are all of one size, so a longer one becomes several.
        size = math.gcd(*groups.unique_consecutive(return_counts=True)[1].tolist())
        scales = scales[..., groups[::size]]
        offsets = None if zeros is None else -zeros[..., groups[::size]] * scales
        return Encoded(Quantized(pack_nibbles(codes) if nibbles else codes, scales, offsets), False, order)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The 4-bit or 8-bit fields of each int32 along the last axis, lowest first, as uint8."""
    if words.dtype != torch.int32 or bits not in (4, 8):
        raise ValueError("its codes are not of 4 or 8 bits, packed in int32")
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else split_bytes(octets)


def split_bytes(octets: Tensor) -> Tensor:
    """Each one's low four bits, and then its high."""
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def _in_whole_groups(groups: Tensor, multiple: int) -> tuple[Tensor | None, Tensor]:
    """An order of columns in which each group is one run that the kernels can take, unless they are so now.

    A run is lengthened by repeating its columns. The second result marks those, to be given a weight of 0.
    """
    counts = groups.unique(return_counts=True)[1]
    padded = counts + -counts % SMALLEST_GROUP
    padded[-1] += -padded.sum() % multiple
    run = torch.repeat_interleave(padded)
    within = torch.arange(len(run)) - (padded.cumsum(0) - padded)[run]
    order = groups.argsort(stable=True)[(counts.cumsum(0) - counts)[run] + within % counts[run]]
    return None if order.equal(torch.arange(len(groups))) else order.int(), within >= counts[run]

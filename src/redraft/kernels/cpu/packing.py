"""Lays a matrix out in the panels that the register tile reads."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from redraft.kernels.cpu import matmul
from redraft.kernels.cpu.notice import announce_compilation
from redraft.kernels.cpu.simd import BFLOAT16_DOT, LANES
from redraft.kernels.cpu.threads import thread_count
from redraft.kernels.cpu.tile import CACHE_LINE, PANEL
from redraft.kernels.quantization import Encoded, Mode, Quantized, encode

Array = NDArray[np.float32]
ONE_MATRIX = np.zeros(0, np.int64)
HELD_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
# How `coded_tile` is told what a word holds.
WORDS = {torch.uint8: torch.uint32, torch.int8: torch.int32, torch.float8_e4m3fn: torch.float32}

announce_compilation()


class PackedMatrix:
    """A weight [outputs, inputs], or a stack of experts' weights.

    Half of a panel's columns come from the first half of the outputs, and half from the second. So each of
    an MLP's gates meets its up projection in one tile.
    """

    def __init__(
        self, weight: Tensor | Encoded, bias: Tensor | None = None, mode: Mode | None = None
    ) -> None:
        """With `mode`, unquantised weights are quantised first."""
        if mode and isinstance(weight, Tensor):
            weight = encode(weight, mode, rotated=True)
        self.lines: NDArray | None = None  # [experts, panels, groups, 2 * PANEL]
        self.column_order: NDArray[np.int32] | None = None  # [experts, columns]
        if isinstance(weight, Tensor):
            experts = weight.detach().reshape(-1, *weight.shape[-2:])
            [self.panels] = _stacked(
                len(experts), ([_in_panels(each, _depth(each.dtype))] for each in experts)
            )
            self.outputs = experts.shape[1]
        else:
            self._take_encoded(weight)
        self.bias = np.zeros(0, np.float32)
        if bias is not None:
            self.bias = as_array(_in_panels(bias.detach().float()[:, None], 1).flatten())

    def _take_encoded(self, encoded: Encoded) -> None:
        experts, rotated, order = encoded
        if experts.codes.ndim == 2:
            experts = experts.map(lambda part: part[None])
        count, self.outputs, columns = experts.codes.shape
        if columns % 4:  # the codes are padded to a whole word, so the inputs must be too
            order = torch.arange(columns + -columns % 4).clamp(max=columns - 1)
        if order is not None:
            self.column_order = order.int().expand(count, -1).numpy()
        lay_out = _for_integer_tile if rotated else _for_coded_tile
        self.panels, self.lines = _stacked(count, (lay_out(experts.select(index)) for index in range(count)))

    def multiply(
        self, x: Array, bounds: NDArray[np.int64] = ONE_MATRIX, activation: str | None = None
    ) -> Array:
        if (order := self.column_order) is not None:
            x = np.take_along_axis(x, order.repeat(np.diff(bounds), axis=0) if len(bounds) else order, axis=1)
        y = matmul.product(
            x, self.panels, self.lines, self.bias, bounds, matmul.GATES[activation], thread_count()
        )
        if not self.outputs % PANEL:
            return y
        half = -(-self.outputs // 2)
        return (
            y[:, :half].copy()
            if activation
            else np.hstack([y[:, :half], y[:, y.shape[1] // 2 :]])[:, : self.outputs].copy()
        )


def as_array(tensor: Tensor) -> NDArray:
    return tensor.view(HELD_AS.get(tensor.dtype, tensor.dtype)).numpy()


def aligned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks for huge pages, which torch does not, and which are quicker to fill and to stream."""
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE :][:size]).view(dtype).view(shape)


def _depth(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.bfloat16 and BFLOAT16_DOT else 1


def _stacked(count: int, experts: Iterable[list[Tensor]]) -> list[NDArray]:
    """Each of the experts' parts as [experts, panels, steps, a step of each column]."""
    stacks: list[Tensor] = []
    for index, parts in enumerate(experts):
        stacks = stacks or [aligned_empty((count, *part.shape), part.dtype) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            _as_words(stack[index]).copy_(_as_words(part))
    return [as_array(stack.flatten(3)) for stack in stacks]


def _for_integer_tile(matrix: Quantized) -> list[Tensor]:
    codes, scales, offsets = matrix
    if offsets is None:  # int8, made unsigned, is one group with an offset
        codes, scales, offsets = codes.view(torch.uint8) ^ 128, scales[:, None], -128 * scales[:, None]
    else:
        codes = codes.view(torch.int8)
    return [_in_panels(codes, 4), _lines(scales, offsets)]


def _for_coded_tile(matrix: Quantized) -> list[Tensor]:
    codes = matrix.unpacked_codes().view(torch.uint8)
    octets = (
        codes[:, ::2] | codes[:, 1::2] << 4 if matrix.bits == 4 else F.pad(codes, (0, -codes.shape[1] % 4))
    )
    words = _in_panels(octets.contiguous().view(torch.int32), 1).view(WORDS[matrix.codes.dtype])
    scales = matrix.scales.float().reshape(len(codes), -1)
    return [
        words,
        _lines(scales, torch.zeros_like(scales) if matrix.offsets is None else matrix.offsets.float()),
    ]


def _lines(scales: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([_in_panels(scales, 1), _in_panels(offsets, 1)], dim=2)


def _in_panels(matrix: Tensor, depth: int) -> Tensor:
    """[outputs, inputs] -> [panels, steps, 2 halves, LANES, depth], padded with zeros."""
    if len(matrix) % 2 or matrix.shape[1] % depth:
        matrix = F.pad(matrix, (0, -matrix.shape[1] % depth, 0, len(matrix) % 2))
    halves = matrix.unflatten(0, (2, -1))
    if spare := -halves.shape[1] % LANES:
        halves = F.pad(halves, (0, 0, 0, spare))
    return halves.unflatten(2, (-1, depth)).unflatten(1, (-1, LANES)).permute(1, 3, 0, 2, 4)


def _as_words(panels: Tensor) -> Tensor:
    """A step is copied several times faster as one word than as its bytes."""
    return panels.view(torch.int32) if panels.shape[-1] * panels.itemsize == 4 else panels

"""Lays a matrix out in the panels that the register tile reads."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from redraft.kernels.cpu import matmul
from redraft.kernels.cpu.simd import BFLOAT16_DOT, LANES
from redraft.kernels.cpu.threads import thread_count
from redraft.kernels.cpu.tile import CACHE_LINE, PANEL
from redraft.kernels.quantization import Mode, hadamard_rotate, quantize_rows

Array = NDArray[np.float32]
ONE_MATRIX = np.zeros(0, np.int64)
HELD_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


class PackedMatrix:
    """A weight [outputs, inputs], or a stack of experts' weights.

    Half of a panel's columns come from the first half of the outputs, and half from the second. So each of
    an MLP's gates meets its up projection in one tile.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, mode: Mode | None = None) -> None:
        experts = weight.detach().view(-1, *weight.shape[-2:])
        self.outputs = experts.shape[1]
        self.bias = np.zeros(0, np.float32)
        if bias is not None:
            self.bias = as_array(_in_panels(bias.detach().float()[:, None], 1).flatten())
        stacks: list[Tensor] = []
        for index, matrix in enumerate(experts):
            parts = _quantized(matrix, mode) if mode else [_in_panels(matrix, _depth(matrix.dtype))]
            stacks = stacks or [aligned_empty((len(experts), *part.shape), part.dtype) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                _as_words(stack[index]).copy_(_as_words(part))
        self.panels = as_array(stacks[0].flatten(3))  # [experts, panels, steps, a step of each column]
        self.lines = as_array(stacks[1].flatten(3)) if mode else None  # [experts, panels, groups, 2 * PANEL]

    def multiply(
        self, x: Array, bounds: NDArray[np.int64] = ONE_MATRIX, activation: str | None = None
    ) -> Array:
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


def _quantized(matrix: Tensor, mode: Mode) -> list[Tensor]:
    codes, scales, offsets = quantize_rows(matrix, mode, hadamard_rotate)
    if offsets is None:  # int8, made unsigned, is one group with an offset
        codes, scales, offsets = codes.view(torch.uint8) ^ 128, scales[:, None], -128 * scales[:, None]
    else:
        codes = codes.view(torch.int8)
    lines = torch.stack([_in_panels(scales, 1), _in_panels(offsets, 1)], dim=2)
    return [_in_panels(codes, 4), lines]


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
    return panels.view(torch.int32) if panels.shape[-1] > 1 else panels

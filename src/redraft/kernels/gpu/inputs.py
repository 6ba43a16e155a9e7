"""Activations in the form that a matrix product wants them: rotated or not, and in 16 bits or in 8.

The kernel that produces them writes that form itself where it can, which saves a launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels import eight_bit, quantization
from redraft.kernels.gpu.dependent_launch import launch_options, wait_for_previous_kernel

ROTATED_GROUP = tl.constexpr(quantization.GROUP)
SCALED_GROUP = tl.constexpr(eight_bit.GROUP)
ROTATION_STAGES = tl.constexpr(quantization.GROUP.bit_length() - 1)


class Input(NamedTuple):
    data: Tensor  # [rows, width]
    scales: Tensor | None = None  # [rows, groups], if the data has 8 bits
    rotated: tl.constexpr = tl.constexpr(False)


class Form(NamedTuple):
    dtype: torch.dtype
    rotated: bool = False

    def empty(self, rows: int, width: int, device: torch.device) -> Input:
        width += -width % quantization.GROUP * self.rotated
        values, scales = torch.empty(rows, width, dtype=self.dtype, device=device), None
        if self.dtype in eight_bit.LARGEST:
            scales = values.new_empty(rows, triton.cdiv(width, eight_bit.GROUP), dtype=torch.float32)
        return Input(values, scales, tl.constexpr(self.rotated))


@triton.jit
def hadamard_rotate(x):
    """The fast Walsh-Hadamard transform of each group: each stage makes pairs (a, b) into (a + b, a - b)."""
    first_of_pair = (tl.arange(0, 2) == 0)[None, :, None]
    for stage in tl.static_range(ROTATION_STAGES):
        pairs = tl.reshape(x, [x.numel // (2 << stage), 2, 1 << stage])
        sums = tl.sum(pairs, 1, keep_dims=True)
        x = tl.reshape(tl.where(first_of_pair, sums, sums - 2 * pairs), x.shape)
    return x * ROTATED_GROUP**-0.5


@triton.jit
def store_input(target, x, row, first, WIDTH: tl.constexpr):
    """Writes `x`, which holds the row's columns from `first` on, and zeros beyond WIDTH."""
    columns = first + tl.arange(0, x.shape[0])
    dtype: tl.constexpr = target.data.dtype.element_ty
    width: tl.constexpr = (
        (WIDTH + ROTATED_GROUP - 1) // ROTATED_GROUP * ROTATED_GROUP if target.rotated else WIDTH
    )
    if target.rotated:
        x = hadamard_rotate(x)
    if target.scales is not None:
        groups = tl.reshape(x, [x.shape[0] // SCALED_GROUP, SCALED_GROUP])
        scales = tl.maximum(tl.max(tl.abs(groups), 1), 1e-20) / (127 if dtype == tl.int8 else 448)
        numbers, count = first // SCALED_GROUP + tl.arange(0, groups.shape[0]), tl.cdiv(width, SCALED_GROUP)
        tl.store(target.scales + row * count + numbers, scales, numbers < count)
        x = tl.reshape(groups / scales[:, None], x.shape)
        if dtype == tl.int8:
            x = tl.floor(x + 0.5)
    tl.store(target.data + row * width + columns, x, columns < width)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 * sqrt(2 / pi)


@triton.jit
def _convert(
    source, target, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if ACTIVATION is None:
        x = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    else:
        gate = tl.load(source + row * 2 * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        up = tl.load(source + (row * 2 + 1) * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        x = activate(gate, ACTIVATION) * up
    store_input(target, x, row, first, WIDTH)


def convert(x: Tensor, form: Form, activation: str | None = None) -> Input:
    """`reference.glu` if there is an `activation`, and then `hadamard_rotate` and `eight_bit.quantize`."""
    if activation is None and form == Form(x.dtype):
        return Input(x)
    rows, width = len(x), x.shape[1] // (2 if activation else 1)
    target, block = form.empty(rows, width, x.device), min(row_block(width), 1024)
    _convert[rows, triton.cdiv(width, block)](
        x, target, activation, width, block, num_warps=max(block // 256, 1), **launch_options(x.device)
    )
    return target


def row_block(width: int) -> int:
    """Lanes that hold a row, in whole groups."""
    return max(triton.next_power_of_2(width), eight_bit.GROUP)

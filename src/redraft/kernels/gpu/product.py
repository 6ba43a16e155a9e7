"""The inner loop of every matrix product, in each weight format.

The weights are the left operand, so that a step's few positions take the tensor cores' short side.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels import quantization
from redraft.kernels.gpu.inputs import SCALED_GROUP, Input

RUN = tl.constexpr(quantization.GROUP // 2)  # 4-bit codes come in pairs of runs: low nibbles, then high

# The card converts numbers more slowly than it reads them, so these move bits instead. Each turns four
# bytes into four bfloat16 weights. A code in the low bits of 128.0 (0x4300) is 128 + code.
INT4 = """{
    .reg .b32 codes, a, b, one, less;
    mov.b32 one, 0x3F803F80; mov.b32 less, 0xC300C300;
    shr.b32 codes, $2, SHIFT; and.b32 codes, codes, 0x0F0F0F0F;
    prmt.b32 a, codes, 0x43, 0x4140; prmt.b32 b, codes, 0x43, 0x4342;
    fma.rn.bf16x2 a, a, one, less; fma.rn.bf16x2 b, b, one, less;
    fma.rn.bf16x2 $0, a, $3, $5; fma.rn.bf16x2 $1, b, $4, $6;
}"""
INT4_LOW, INT4_HIGH = (tl.constexpr(INT4.replace("SHIFT", shift)) for shift in "04")
# The sign, exponent and mantissa go to their places, and a factor of 2**120 (0x7B80) corrects the bias.
FP8 = tl.constexpr("""{
    .reg .b32 a, b, factor, zero;
    mov.b32 factor, 0x7B807B80; mov.b32 zero, 0x80008000;
    prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2;
    shl.b32 a, a, 4; shl.b32 b, b, 4;
    and.b32 a, a, 0x87F087F0; and.b32 b, b, 0x87F087F0;
    fma.rn.bf16x2 $0, a, factor, zero; fma.rn.bf16x2 $1, b, factor, zero;
}""")


class Operands(NamedTuple):
    x: Input
    codes: Tensor
    scales: Tensor | None
    offsets: Tensor | None
    column_orders: Tensor | None  # [experts, columns]: the column of x that each of the weights' meets
    x_width: tl.constexpr
    columns: tl.constexpr
    group: tl.constexpr  # columns that share a scale, or 0 if a row has one


@triton.jit
def product(operands, expert, x_rows, live, w_rows, first, SHARE: tl.constexpr, BLOCK_K: tl.constexpr):
    """[weight rows, x rows], over the SHARE columns from `first`."""
    total = tl.zeros([w_rows.shape[0], x_rows.shape[0]], tl.float32)
    packed: tl.constexpr = operands.codes.dtype.element_ty == tl.uint8
    eight_bit: tl.constexpr = operands.x.scales is not None
    row_scales = (
        _int8_steps(operands, w_rows, operands.columns // operands.group) if packed and eight_bit else None
    )
    for step in range(0, SHARE, BLOCK_K):
        start = tl.multiple_of(first + step, BLOCK_K)
        if eight_bit:
            total += _in_8_bits(operands, expert, x_rows, live, w_rows, start, row_scales, BLOCK_K)
        elif packed:
            total = _add_unpacked(total, operands, expert, x_rows, live, w_rows, start, BLOCK_K)
        else:
            total = _add_widened(total, operands, expert, x_rows, live, w_rows, start, BLOCK_K)
    if row_scales is not None:
        total *= row_scales[:, None]
    elif operands.scales is not None and operands.group == 0:
        total *= tl.load(operands.scales + w_rows)[:, None]
    return total


@triton.jit
def _load_x(operands, expert, x_rows, live, inner, BLOCK_K: tl.constexpr):
    inside = (inner < operands.columns) | (operands.columns % BLOCK_K == 0)
    if operands.column_orders is not None:
        inner = tl.load(operands.column_orders + expert * operands.columns + inner, inside, 0)
    at = x_rows[None, :] * operands.x_width + inner[:, None]
    return tl.load(operands.x.data + at, inside[:, None] & live[None, :], 0.0)


@triton.jit
def _load_rows(matrix, w_rows, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = first + tl.arange(0, BLOCK)
    inside = (at < WIDTH) | (WIDTH % BLOCK == 0)
    return tl.load(matrix + w_rows[:, None] * WIDTH + at[None, :], inside[None, :], 0.0)


@triton.jit
def _of_groups(by_group, operands, w_rows, columns, BLOCK_K: tl.constexpr, REPEATS: tl.constexpr):
    """[weight rows, len(columns) * REPEATS]: the scale or offset of each column's group."""
    inside = (columns < operands.columns) | (operands.columns % BLOCK_K == 0)
    at = w_rows[:, None] * (operands.columns // operands.group) + columns[None, :] // operands.group
    values = tl.load(by_group + at, inside[None, :], 0)
    repeated = tl.broadcast_to(values[:, :, None], [w_rows.shape[0], columns.shape[0], REPEATS])
    return tl.reshape(repeated, [w_rows.shape[0], columns.shape[0] * REPEATS])


@triton.jit
def _lines(operands, w_rows, start, HIGH: tl.constexpr, BLOCK_K: tl.constexpr, REPEATS: tl.constexpr):
    """The scale and offset of each run of low nibbles, or of high ones."""
    runs = start + 2 * RUN * tl.arange(0, BLOCK_K // (2 * RUN)) + HIGH * (operands.group % (2 * RUN))
    return (
        _of_groups(operands.scales, operands, w_rows, runs, BLOCK_K, REPEATS),
        _of_groups(operands.offsets, operands, w_rows, runs, BLOCK_K, REPEATS),
    )


@triton.jit
def _add_widened(total, operands, expert, x_rows, live, w_rows, start, BLOCK_K: tl.constexpr):
    w = _load_rows(operands.codes, w_rows, start, operands.columns, BLOCK_K)
    x = _load_x(operands, expert, x_rows, live, start + tl.arange(0, BLOCK_K), BLOCK_K)
    if w.dtype == tl.float8e4nv and x.dtype == tl.bfloat16:
        w = tl.inline_asm_elementwise(FP8, "=r,=r,r", [w.to(tl.int8, bitcast=True)], tl.bfloat16, True, 4)
    w = w.to(x.dtype)
    if operands.group == 0:
        return tl.dot(w, x, total, input_precision="ieee")
    elif operands.group % BLOCK_K == 0 and operands.offsets is None:
        scale = _of_groups(operands.scales, operands, w_rows, start + tl.arange(0, 1), BLOCK_K, 1)
        return total + tl.dot(w, x, input_precision="ieee") * scale.to(tl.float32)
    else:
        run: tl.constexpr = 16 if operands.group % 32 else 32
        runs = start + run * tl.arange(0, BLOCK_K // run)
        exact = w.to(tl.float32) * _of_groups(operands.scales, operands, w_rows, runs, BLOCK_K, run)
        if operands.offsets is not None:
            exact += _of_groups(operands.offsets, operands, w_rows, runs, BLOCK_K, run)
        return tl.dot(exact.to(x.dtype), x, total, input_precision="ieee")


@triton.jit
def _add_unpacked(total, operands, expert, x_rows, live, w_rows, start, BLOCK_K: tl.constexpr):
    packed = _load_rows(operands.codes, w_rows, start // 2, operands.columns // 2, BLOCK_K // 2)
    octets = start // 2 + tl.arange(0, BLOCK_K // 2)
    for high in tl.static_range(2):
        x = _load_x(operands, expert, x_rows, live, (octets // RUN * 2 + high) * RUN + octets % RUN, BLOCK_K)
        scale, offset = _lines(operands, w_rows, start, high, BLOCK_K, RUN)
        if x.dtype == tl.bfloat16:
            w = tl.inline_asm_elementwise(
                INT4_HIGH if high else INT4_LOW, "=r,=r,r,r,r,r,r",
                [packed, scale.to(tl.bfloat16), offset.to(tl.bfloat16)], tl.bfloat16, True, 4,
            )  # fmt: skip
        else:
            codes = ((packed >> (4 * high)) & 15).to(tl.float32)
            w = (codes * scale.to(tl.float32) + offset.to(tl.float32)).to(x.dtype)
        total = tl.dot(w, x, total, input_precision="ieee")
    return total


@triton.jit
def _in_8_bits(operands, expert, x_rows, live, w_rows, start, steps, BLOCK_K: tl.constexpr):
    """The product over one group of activations. 8-bit weights reach the tensor cores as they are stored."""
    tl.static_assert(BLOCK_K == SCALED_GROUP)
    first_scales = tl.where(live, x_rows, 0).to(tl.int32) * tl.cdiv(operands.columns, SCALED_GROUP)
    scales = tl.load(operands.x.scales + start // SCALED_GROUP + first_scales)[None, :]
    if steps is not None:
        w = _int4_as_int8(operands, w_rows, start, steps, BLOCK_K)
    else:
        w = _load_rows(operands.codes, w_rows, start, operands.columns, BLOCK_K)
    sums = tl.dot(w, _load_x(operands, expert, x_rows, live, start + tl.arange(0, BLOCK_K), BLOCK_K)).to(
        tl.float32
    )
    if steps is None and operands.group != 0:
        sums *= _of_groups(operands.scales, operands, w_rows, start + tl.arange(0, 1), BLOCK_K, 1)
    return sums * scales


@triton.jit
def _int8_steps(operands, w_rows, GROUPS: tl.constexpr):
    """For each row of 4-bit weights, the scale at which int8 holds them all."""
    reach = tl.zeros([w_rows.shape[0], 16], tl.float32)
    for first in range(0, GROUPS, 16):
        low = _load_rows(operands.offsets, w_rows, first, GROUPS, 16).to(tl.float32)
        high = low + 15 * _load_rows(operands.scales, w_rows, first, GROUPS, 16).to(tl.float32)
        reach = tl.maximum(reach, tl.maximum(tl.abs(low), tl.abs(high)))
    return tl.maximum(tl.max(reach, 1), 1e-20) / 127


@triton.jit
def _int4_as_int8(operands, w_rows, start, steps, BLOCK_K: tl.constexpr):
    matrix = operands.codes.to(tl.pointer_type(tl.int32))
    words = _load_rows(matrix, w_rows, start // 8, operands.columns // 8, BLOCK_K // 8)
    low = _nibbles_as_bytes(words, operands, w_rows, start, steps, 0, BLOCK_K)
    high = _nibbles_as_bytes(words, operands, w_rows, start, steps, 1, BLOCK_K)
    words = tl.reshape(tl.permute(tl.join(low, high), [0, 1, 3, 2]), [w_rows.shape[0], BLOCK_K // 4])
    even, odd = tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)
    return tl.reshape(tl.join(even, odd).to(tl.int8), [w_rows.shape[0], BLOCK_K])


@triton.jit
def _nibbles_as_bytes(words, operands, w_rows, start, steps, HIGH: tl.constexpr, BLOCK_K: tl.constexpr):
    """[weight rows, runs, words]. One multiply-add gives two weights, each in the upper 8 of 16 bits."""
    scale, offset = _lines(operands, w_rows, start, HIGH, BLOCK_K, RUN // 4)
    per_step = (256 / steps)[:, None]
    slope = tl.floor(scale.to(tl.float32) * per_step + 0.5).to(tl.int32)
    # 128 is added to each weight, so that neither borrows from the other, and a half to round it.
    base = (offset.to(tl.float32) * per_step + 128.5 * 256).to(tl.int32) * 0x10001
    even = ((words >> (4 * HIGH)) & 0x000F000F) * slope + base
    odd = ((words >> (4 * HIGH + 8)) & 0x000F000F) * slope + base
    signed = (((even >> 8) & 0x00FF00FF) | (odd & ~0x00FF00FF)) ^ ~0x7F7F7F7F
    return tl.reshape(signed, [w_rows.shape[0], BLOCK_K // (2 * RUN), RUN // 4])

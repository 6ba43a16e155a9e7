"""The inner loop of every matrix product, in each weight format.

The weights are the left operand, so that a step's few positions take the tensor cores' short side.
"""

import triton
import triton.language as tl

from redraft.kernels import quantization

GROUP = tl.constexpr(quantization.GROUP)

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


@triton.jit
def product(
    x, x_rows, live, codes, scales, offsets, w_rows, first,
    K: tl.constexpr, SHARE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[weight rows, x rows], over the SHARE columns from `first`."""
    total = tl.zeros([w_rows.shape[0], x_rows.shape[0]], tl.float32)
    dtype: tl.constexpr = x.dtype.element_ty
    even: tl.constexpr = K % BLOCK_K == 0
    x += x_rows[None, :] * K
    for step in range(0, SHARE, BLOCK_K):
        start = tl.multiple_of(first + step, BLOCK_K)
        if offsets is None:
            inner = start + tl.arange(0, BLOCK_K)
            inside = (inner < K) | even
            w = tl.load(codes + w_rows[:, None] * K + inner[None, :], inside[None, :], 0.0)
            xs = tl.load(x + inner[:, None], inside[:, None] & live[None, :], 0)
            total = tl.dot(_widen(w, dtype), xs, total, input_precision="ieee")
        else:
            octets = start // 2 + tl.arange(0, BLOCK_K // 2)
            inside = (octets < K // 2) | even
            packed = tl.load(codes + w_rows[:, None] * (K // 2) + octets[None, :], inside[None, :], 0)
            scale = _for_each_byte(scales, w_rows, start, K, BLOCK_K)
            offset = _for_each_byte(offsets, w_rows, start, K, BLOCK_K)
            for half in tl.static_range(2):
                inner = (octets // (GROUP // 2) * 2 + half) * (GROUP // 2) + octets % (GROUP // 2)
                xs = tl.load(x + inner[:, None], inside[:, None] & live[None, :], 0)
                total = tl.dot(_unpack(packed, scale, offset, half, dtype), xs, total, input_precision="ieee")
    if offsets is None and scales is not None:
        total *= tl.load(scales + w_rows)[:, None]
    return total


@triton.jit
def _widen(w, dtype: tl.constexpr):
    if w.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(FP8, "=r,=r,r", [w.to(tl.int8, bitcast=True)], tl.bfloat16, True, 4)
    else:
        return w.to(dtype)


@triton.jit
def _for_each_byte(by_group, w_rows, start, K: tl.constexpr, BLOCK_K: tl.constexpr):
    groups = start // GROUP + tl.arange(0, BLOCK_K // GROUP)
    inside = (groups < K // GROUP) | (K % BLOCK_K == 0)
    values = tl.load(by_group + w_rows[:, None] * (K // GROUP) + groups[None, :], inside[None, :], 0)
    repeated = tl.broadcast_to(values[:, :, None], [w_rows.shape[0], BLOCK_K // GROUP, GROUP // 2])
    return tl.reshape(repeated, [w_rows.shape[0], BLOCK_K // 2])


@triton.jit
def _unpack(packed, scale, offset, HIGH: tl.constexpr, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            INT4_HIGH if HIGH else INT4_LOW, "=r,=r,r,r,r,r,r", [packed, scale, offset], tl.bfloat16, True, 4
        )
    else:
        codes = ((packed >> (4 * HIGH)) & 15).to(tl.float32)
        return (codes * scale.to(tl.float32) + offset.to(tl.float32)).to(dtype)

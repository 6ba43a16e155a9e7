"""The register tile for another tool's codes, which are decoded in registers and meet float32 activations.

The integer tile is faster, but rounds the activations, which is safe only for weights that were rotated.
A step is one 32-bit word of each column, and the panels' dtype says what a word holds.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from redraft.kernels.cpu.simd import FLOATS, I64, INTS, LANES, emit_fma, emit_read, emit_splat, emit_store
from redraft.kernels.cpu.tile import _Emitter

NIBBLES, BYTES, E4M3 = types.uint32, types.int32, types.float32
CODES_IN_A_WORD = {NIBBLES: 8, BYTES: 4, E4M3: 4}


def is_coded(panels, lines):
    """Of the types of a product's operands."""
    return lines != types.none and panels.dtype in CODES_IN_A_WORD


def _code(builder, kind, words, index):
    if kind == NIBBLES:
        return builder.sitofp(builder.and_(builder.lshr(words, INTS(4 * index)), INTS(15)), FLOATS)
    on_top = builder.shl(words, INTS(24 - 8 * index))
    if kind == BYTES:
        return builder.sitofp(builder.ashr(on_top, INTS(24)), FLOATS)
    # The sign, exponent and mantissa go to their places, and a factor corrects the exponent's bias.
    bits = builder.and_(builder.ashr(on_top, INTS(4)), INTS(0x87F00000 - 2**32))
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0**120))


@intrinsic
def coded_tile(typing, rows, steps, x, weights, out, ahead, lines, groups):
    """`float_tile` for weights of code * scale + offset. See `integer_tile` for `lines` and `groups`."""

    def generate(context, builder, signature, arguments):
        tile = _Emitter(context, builder, signature, arguments)
        line, kind = tile.operand(6), tile.weight_type
        depth = CODES_IN_A_WORD[kind]

        def emit_step(step, scales, offsets, sums):
            tile.prefetch(step)
            words = [
                emit_read(builder, tile.at(tile.weights, step, 4 * LANES * half), INTS) for half in (0, 1)
            ]
            for index in range(depth):
                halves = [
                    emit_fma(builder, _code(builder, kind, word, index), scale, offset)
                    for word, scale, offset in zip(words, scales, offsets, strict=True)
                ]
                along = builder.add(builder.mul(step, I64(4 * depth)), I64(4 * index))
                for row, totals in enumerate(sums):
                    own = emit_splat(builder, emit_read(builder, tile.at(tile.x, row, along), ir.FloatType()))
                    for total, half in zip(totals, halves, strict=True):
                        builder.store(emit_fma(builder, half, own, builder.load(total)), total)

        def emit(rows):
            sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in range(rows)]
            with cgutils.for_range(builder, arguments[7]) as group:
                parts = [
                    emit_read(builder, tile.at(line, group.index, 4 * LANES * n), FLOATS) for n in range(4)
                ]
                with cgutils.for_range(builder, tile.steps) as loop:
                    step = builder.add(builder.mul(group.index, tile.steps), loop.index)
                    emit_step(step, parts[:2], parts[2:], sums)
            for total, address in tile.with_outputs(sums):
                emit_store(builder, address, builder.load(total))

        tile.for_each_height(emit)

    return types.void(types.intp, types.intp, x, weights, out, ahead, lines, types.intp), generate

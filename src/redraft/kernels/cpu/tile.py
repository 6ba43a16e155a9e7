"""The register tile that every product is made of: a few rows of activations times one panel of weights.

A panel is PANEL columns, stored step by step along the inner dimension. A step is what one multiply-add
instruction takes from each column:

| activations | weights | a step of one column |
|---|---|---|
| float32 | float32, bfloat16 or float16 | one value |
| bfloat16 | bfloat16 | two values |
| int8 | unsigned 8-bit codes | four bytes |
| int8 | unsigned 4-bit codes, held as int8 | four codes in the low halves, and four more in the high |
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from redraft.kernels.cpu.simd import (
    AVX512,
    BFLOAT16,
    BYTE_DOT,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    call,
    emit_address,
    emit_fma,
    emit_load,
    emit_read,
    emit_splat,
    emit_store,
)
from redraft.kernels.quantization import GROUP

PANEL = 2 * LANES
ROWS = 8 if AVX512 else 6  # each takes two registers for its sums
CACHE_LINE = 64


class _BFloatType(ir.Type):
    def _to_string(self):
        return "bfloat"


PAIRS = ir.VectorType(_BFloatType(), 2 * LANES)


def _multiply_add(builder, dtype, sums, weights, x):
    """All three are a register's worth, and `dtype` is that of `x`."""
    if dtype == types.float32:
        return emit_fma(builder, weights, builder.bitcast(x, FLOATS), sums)
    if dtype == BFLOAT16:
        weights, x = (builder.bitcast(each, PAIRS) for each in (weights, x))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, x)
    if BYTE_DOT:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, weights, x)
    name = "llvm.x86.avx512.{}.512" if AVX512 else "llvm.x86.avx2.{}"
    bytes_to_words, words_to_ints = ("pmaddubs.w", "pmaddw.d") if AVX512 else ("pmadd.ub.sw", "pmadd.wd")
    words = ir.VectorType(I16, 2 * LANES)
    weights, x = (builder.bitcast(each, ir.VectorType(I8, 4 * LANES)) for each in (weights, x))
    pair_sums = call(builder, name.format(bytes_to_words), words, weights, x)
    return builder.add(sums, call(builder, name.format(words_to_ints), INTS, pair_sums, words(1)))


class _Emitter:
    """Holds one tile's operands, each as an address and a stride in bytes."""

    def __init__(self, context, builder, signature, arguments):
        self.context, self.builder = context, builder
        self.operands = list(zip(signature.args, arguments, strict=True))
        self.rows, self.steps = arguments[:2]
        self.x, self.weights, self.out, self.ahead = map(self.operand, range(2, 6))
        self.x_type, self.weight_type = signature.args[2][0].dtype, signature.args[3][0].dtype

    def operand(self, number):
        kind, value = self.operands[number]
        array, start, stride = cgutils.unpack_tuple(self.builder, value)
        address = emit_address(self.context, self.builder, kind[0], array, start)
        return address, self.builder.mul(stride, I64(kind[0].dtype.bitwidth // 8))

    def at(self, operand, index, offset=0):
        address, stride = operand
        index, offset = (I64(each) if isinstance(each, int) else each for each in (index, offset))
        return self.builder.add(self.builder.add(address, self.builder.mul(stride, index)), offset)

    def for_each_height(self, emit):
        """Registers cannot be indexed, so each number of rows has its own code."""
        builder = self.builder
        end = builder.append_basic_block()
        switch = builder.switch(self.rows, end)
        for rows in range(1, ROWS + 1):
            switch.add_case(I64(rows), block := builder.append_basic_block())
            builder.position_at_end(block)
            emit(rows)
            builder.branch(end)
        builder.position_at_end(end)

    def sums(self, rows, first_step, x_offset, onto_out=None):
        """[rows][2] registers: the products over `steps` steps."""
        builder, kind = self.builder, INTS if self.x_type == types.int8 else FLOATS
        sums = [[cgutils.alloca_once_value(builder, kind(None)) for _ in range(2)] for _ in range(rows)]
        if onto_out is not None:
            with builder.if_then(onto_out):
                for total, address in self.with_outputs(sums):
                    builder.store(emit_read(builder, address, FLOATS), total)
        with cgutils.for_range(builder, self.steps) as loop:
            step, along = builder.add(first_step, loop.index), builder.mul(loop.index, I64(4))
            self.prefetch(step)
            for further, weights in self.step_weights(step):
                offset = builder.add(builder.add(x_offset, along), I64(further))
                for row in range(rows):
                    x = emit_splat(builder, emit_read(builder, self.at(self.x, row, offset), I32))
                    for total, half in zip(sums[row], weights, strict=True):
                        builder.store(
                            _multiply_add(builder, self.x_type, builder.load(total), half, x), total
                        )
        return [[builder.load(total) for total in row] for row in sums]

    def with_outputs(self, registers):
        for row, halves in enumerate(registers):
            for half, register in enumerate(halves):
                yield register, self.at(self.out, row, 4 * LANES * half)

    def step_weights(self, step):
        """(how much further along x they apply, the panel's two halves)"""
        builder = self.builder
        halves = [self.at(self.weights, step, half * self.step_bytes // 2) for half in range(2)]
        if self.x_type == types.float32:
            return [(0, [emit_load(builder, half, self.weight_type) for half in halves])]
        packed = [emit_read(builder, half, INTS) for half in halves]
        if self.weight_type != types.int8:
            return [(0, packed)]
        return [
            (further, [builder.and_(builder.lshr(each, INTS(shift)), INTS(0x0F0F0F0F)) for each in packed])
            for further, shift in ((0, 0), (GROUP // 2, 4))
        ]

    @property
    def step_bytes(self):
        return PANEL * (self.weight_type.bitwidth // 8 if self.x_type == types.float32 else 4)

    def prefetch(self, step):
        for line in range(0, self.step_bytes, CACHE_LINE):
            address = self.builder.inttoptr(self.at(self.ahead, step, line), I8.as_pointer())
            call(self.builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@intrinsic
def float_tile(typing, rows, steps, x, weights, out, ahead, accumulate):
    """out[:rows, :PANEL] = (or +=) x[:rows] @ weights, while `ahead` is fetched, a stride a step.

    Each operand is (array, first element, stride).
    """

    def generate(context, builder, signature, arguments):
        tile = _Emitter(context, builder, signature, arguments)

        def emit(rows):
            for total, address in tile.with_outputs(tile.sums(rows, I64(0), I64(0), arguments[6])):
                emit_store(builder, address, total)

        tile.for_each_height(emit)

    return types.void(types.intp, types.intp, x, weights, out, ahead, types.boolean), generate


@intrinsic
def integer_tile(typing, rows, steps, x, weights, out, ahead, lines, x_sums, groups):
    """`float_tile` for weights of code * scale + offset, in `groups` groups of `steps` steps.

    `lines` holds each group's PANEL scales and then its offsets, and `x_sums` each row's sum over each group.
    """

    def generate(context, builder, signature, arguments):
        tile = _Emitter(context, builder, signature, arguments)
        line, x_sum, line_type = tile.operand(6), tile.operand(7), lines[0].dtype

        def emit(rows):
            totals = [
                [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in range(rows)
            ]
            with cgutils.for_range(builder, arguments[8]) as loop:
                group = loop.index
                sums = tile.sums(rows, builder.mul(group, tile.steps), builder.mul(group, I64(GROUP)))
                parts = [
                    emit_load(
                        builder, tile.at(line, group, part * LANES * line_type.bitwidth // 8), line_type
                    )
                    for part in range(4)
                ]
                for row in range(rows):
                    own = emit_read(builder, tile.at(x_sum, row, builder.mul(group, I64(4))), ir.FloatType())
                    for half, total in enumerate(totals[row]):
                        shifted = emit_fma(
                            builder, emit_splat(builder, own), parts[2 + half], builder.load(total)
                        )
                        codes = builder.sitofp(sums[row][half], FLOATS)
                        builder.store(emit_fma(builder, codes, parts[half], shifted), total)
            for total, address in tile.with_outputs(totals):
                emit_store(builder, address, builder.load(total))

        tile.for_each_height(emit)

    return types.void(types.intp, types.intp, x, weights, out, ahead, lines, x_sums, types.intp), generate

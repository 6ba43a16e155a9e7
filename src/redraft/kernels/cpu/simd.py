"""A SIMD register of float32 for Numba code, and what this CPU can do with one.

Arrays are C-contiguous and indexed flat. NumPy has no bfloat16 and Numba no float16, so they are held as
uint16 and int16, and `load` and `store` convert by the array's type.
"""

import math
import operator

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

FEATURES = {
    each[1:] for each in (numba.config.CPU_FEATURES or get_host_cpu_features()).split(",") if "+" in each
}
SUPPORTED = {"avx2", "fma", "f16c"} <= FEATURES
AVX512 = {"avx512f", "avx512bw", "avx512vl"} <= FEATURES
BFLOAT16_DOT = AVX512 and "avx512bf16" in FEATURES
BYTE_DOT = ("avx512vnni" if AVX512 else "avxvnni") in FEATURES
LANES = 16 if AVX512 else 8

BFLOAT16, FLOAT16 = types.uint16, types.int16
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

# Compiled on first use and cached on disk. Division by zero gives inf, as in torch.
kernel = numba.njit(cache=True, error_model="numpy")
parallel_kernel = numba.njit(cache=True, error_model="numpy", parallel=True)
# For loops that LLVM is to vectorise, which may reorder their sums.
loop = numba.njit(error_model="numpy", fastmath={"reassoc", "contract"}, _nrt=False)


class Vector(types.Type):
    def __init__(self):
        super().__init__("Vector")


vector = Vector()


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, FLOATS)


def call(builder, name, result, *arguments):
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_splat(builder, scalar):
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


def emit_fma(builder, a, b, c):
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


def emit_read(builder, address, kind):
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_load(builder, address, dtype):
    if dtype == types.float32:
        return emit_read(builder, address, FLOATS)
    if dtype == FLOAT16:
        return builder.fpext(emit_read(builder, address, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    halves = builder.zext(emit_read(builder, address, ir.VectorType(I16, LANES)), INTS)
    return builder.bitcast(builder.shl(halves, INTS(16)), FLOATS)


def emit_store(builder, address, value):
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_address(context, builder, array_type, array, index):
    data = context.make_array(array_type)(context, builder, array).data
    return builder.ptrtoint(builder.gep(data, [index]), I64)


@intrinsic
def load(typing, array, index):
    def generate(context, builder, signature, arguments):
        return emit_load(builder, emit_address(context, builder, array, *arguments), array.dtype)

    return vector(array, types.intp), generate


@intrinsic
def store(typing, array, index, value):
    """Into float32, or rounded into int8."""

    def generate(context, builder, signature, arguments):
        stored = arguments[2]
        if array.dtype == types.int8:
            rounded = call(builder, f"llvm.rint.v{LANES}f32", FLOATS, stored)
            stored = builder.trunc(builder.fptosi(rounded, INTS), ir.VectorType(I8, LANES))
        emit_store(builder, emit_address(context, builder, array, *arguments[:2]), stored)

    return types.void(array, types.intp, vector), generate


@intrinsic
def splat(typing, scalar):
    return vector(types.float32), lambda context, builder, _, arguments: emit_splat(builder, arguments[0])


def _emit_maximum(builder, a, b):
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lane_by_lane(emit):
    @intrinsic
    def apply(typing, a, b):
        return vector(vector, vector), lambda context, builder, _, arguments: emit(builder, *arguments)

    return apply


def _define(symbol, emit):
    apply = _lane_by_lane(emit)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == vector else None)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
maximum = _lane_by_lane(_emit_maximum)


def _emit_swapped(builder, value, distance):
    return builder.shuffle_vector(value, value, INTS([lane ^ distance for lane in range(LANES)]))


DISTANCES = [1 << level for level in range(LANES.bit_length() - 1)]


@intrinsic
def largest(typing, value):
    def generate(context, builder, signature, arguments):
        [best] = arguments
        for distance in DISTANCES:
            best = _emit_maximum(builder, best, _emit_swapped(builder, best, distance))
        return builder.extract_element(best, I32(0))

    return types.float32(vector), generate


@intrinsic
def butterflies(typing, value):
    """The lanes' Walsh-Hadamard transform, not normalised."""

    def generate(context, builder, signature, arguments):
        [mixed] = arguments
        for distance in DISTANCES:
            signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            mixed = emit_fma(builder, mixed, signs, _emit_swapped(builder, mixed, distance))
        return mixed

    return vector(vector), generate


@intrinsic
def exp(typing, value):
    """2ⁿ·eʳ with eʳ by its Taylor series, to float32's precision. Exactly 0 below e⁻⁸⁰, and at most e⁸⁰."""

    def generate(context, builder, signature, arguments):
        [x] = arguments
        vanishes = builder.fcmp_ordered("<", x, FLOATS(-80.0))
        x = builder.select(builder.fcmp_ordered(">", x, FLOATS(80.0)), FLOATS(80.0), x)
        n = call(builder, f"llvm.rint.v{LANES}f32", FLOATS, builder.fmul(x, FLOATS(1 / math.log(2))))
        log2_high = float(np.float32(math.log(2)))
        r = emit_fma(builder, n, FLOATS(-log2_high), x)
        r = emit_fma(builder, n, FLOATS(log2_high - math.log(2)), r)
        series = FLOATS(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = emit_fma(builder, series, r, FLOATS(1 / math.factorial(power)))
        # Adding 1.5·2²³ leaves the biased exponent in the low bits, even of a NaN, which a cast would not.
        exponent = builder.bitcast(builder.fadd(n, FLOATS(1.5 * 2**23 + 127)), INTS)
        scale = builder.bitcast(builder.shl(exponent, INTS(23)), FLOATS)
        return builder.select(vanishes, FLOATS(0.0), builder.fmul(series, scale))

    return vector(vector), generate


@intrinsic
def stored_as(typing, array, scalar):
    """A float32 as an element of `array`: itself, or the nearest bfloat16's bits."""

    def generate(context, builder, signature, arguments):
        if array.dtype == types.float32:
            return arguments[1]
        bits = builder.bitcast(arguments[1], I32)
        tie_to_even = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, tie_to_even), I32(16)), I16)

    return array.dtype(array, types.float32), generate

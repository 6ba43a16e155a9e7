"""Products with a packed matrix, or with all of a layer's experts in one call."""

import numba
import numpy as np
from numba import types
from numba.extending import overload

from redraft.kernels.cpu.coded_tile import coded_tile, is_coded
from redraft.kernels.cpu.simd import (
    BFLOAT16,
    BFLOAT16_DOT,
    BYTE_DOT,
    LANES,
    butterflies,
    exp,
    largest,
    load,
    loop,
    maximum,
    parallel_kernel,
    splat,
    store,
    stored_as,
)
from redraft.kernels.cpu.tile import PANEL, ROWS, float_tile, integer_tile
from redraft.kernels.quantization import GROUP

CACHED_BYTES = 2**18  # of activations, which stay in the core's cache while the panels pass
PREFETCH_BYTES = 12288  # about what a core can read in the time that memory takes to answer, a few times over
SHARED_OUT_FROM = (
    2**15
)  # activations. One thread prepares fewer in the time that it takes to start the others
# Each activation is x * sigmoid(x * (linear + cubic * x²)). These are its (linear, cubic).
GATES = {
    None: (0.0, 0.0),
    "silu": (1.0, 0.0),
    "gelu_tanh": ((8 / np.pi) ** 0.5, 0.044715 * (8 / np.pi) ** 0.5),
}


def empty_activations(x, panels, lines):
    """Room for (x in the form that the panels' tile takes, each row's scale, its sum over each group)."""


def prepare_activations(x, first, stop, panels, prepared, scales, sums):
    """Fills those rows of what `empty_activations` gave."""


@overload(empty_activations)
def _empty_activations(x, panels, lines):
    def as_integers(x, panels, lines):
        codes = np.empty((len(x), -(-x.shape[1] // GROUP) * GROUP), np.int8)
        return codes, np.empty(len(x), np.float32), np.empty((len(x), lines.shape[2]), np.float32)

    def as_bfloat16(x, panels, lines):
        return np.empty((len(x), x.shape[1] + x.shape[1] % 2), np.uint16), None, None

    if lines != types.none and not is_coded(panels, lines):
        return as_integers
    return (
        as_bfloat16 if panels.dtype == BFLOAT16 and BFLOAT16_DOT else lambda x, panels, lines: (x, None, None)
    )


@overload(prepare_activations)
def _prepare_activations(x, first, stop, panels, prepared, scales, sums):
    # Without VNNI, pairs of products are summed in 16 bits, which 8 by 8 bits could overflow.
    levels = 127 if BYTE_DOT or panels.dtype == types.int8 else 63

    def as_integers(x, first, stop, panels, prepared, scales, sums):
        _quantize(x, first, stop, levels, prepared, scales, sums)

    def as_bfloat16(x, first, stop, panels, prepared, scales, sums):
        for row in range(first, stop):
            prepared[row, -1] = 0
            for column in range(x.shape[1]):
                prepared[row, column] = stored_as(prepared, x[row, column])

    def as_it_is(x, first, stop, panels, prepared, scales, sums):
        pass

    return {types.int8: as_integers, BFLOAT16: as_bfloat16}.get(prepared.dtype, as_it_is)


@numba.njit(error_model="numpy")
def _quantize(x, first, stop, levels, codes, scales, sums):
    """Each row after `quantization.hadamard_rotate`, by its own scale, so that none depends on its batch."""
    width, padded = x.shape[1], codes.shape[1]
    rotated = np.empty(padded, np.float32)
    for row in range(first, stop):
        for column in range(width):
            rotated[column] = x[row, column]
        for column in range(width, padded):
            rotated[column] = 0
        step = max(_hadamard(rotated), np.float32(1e-20)) / levels
        scales[row] = step / GROUP**0.5
        for at in range(0, padded, LANES):
            store(codes, row * padded + at, load(rotated, at) * splat(1 / step))
        _sum_groups(codes[row], sums[row])


@loop
def _hadamard(x):
    """Transforms each group in place, and returns the largest magnitude."""
    for at in range(0, len(x), LANES):
        store(x, at, butterflies(load(x, at)))
    distance = LANES
    while distance < GROUP:
        for at in range(0, len(x), LANES):
            if not at & distance:
                low, high = load(x, at), load(x, at + distance)
                store(x, at, low + high)
                store(x, at + distance, low - high)
        distance *= 2
    peak = splat(0)
    for at in range(0, len(x), LANES):
        peak = maximum(peak, maximum(load(x, at), splat(0) - load(x, at)))
    return largest(peak)


@loop
def _sum_groups(codes, sums):
    size = len(codes) // len(sums)
    for group in range(len(sums)):
        own, total = codes[group * size :], np.int32(0)
        for at in range(size):
            total = np.int32(total + own[at])
        sums[group] = total


@parallel_kernel
def product(x, panels, lines, bias, bounds, gate, threads):
    """x @ weight.T + bias, and then `reference.glu` if `gate` is an activation's.

    See `packing.PackedMatrix` for the operands.
    Expert e takes the rows from bounds[e] to bounds[e + 1]. With no bounds there is one matrix.
    Absent bounds and biases are empty, not None, which would be compiled apart.
    """
    prepared, x_scales, x_sums = empty_activations(x, panels, lines)
    if x.size < SHARED_OUT_FROM:
        prepare_activations(x, 0, len(x), panels, prepared, x_scales, x_sums)
    else:
        for thread in numba.prange(threads):
            first, stop = len(x) * thread // threads, len(x) * (thread + 1) // threads
            prepare_activations(x, np.int64(first), np.int64(stop), panels, prepared, x_scales, x_sums)
    out = np.empty((len(x), panels.shape[1] * (LANES if gate[0] else PANEL)), np.float32)
    work = _active_experts(bounds, len(x))
    for thread in numba.prange(threads):
        first, stop = (
            len(work) * panels.shape[1] * thread // threads,
            len(work) * panels.shape[1] * (thread + 1) // threads,
        )
        _multiply(prepared, x_scales, x_sums, panels, lines, bias, work, first, stop, gate, out)
    return out


@numba.njit
def _active_experts(bounds, rows):
    """[experts with any rows, 3]: the expert, its first row and its last plus one."""
    work, count = np.empty((len(bounds) + 1, 3), np.int64), 0
    if not len(bounds):
        work[0, 0], work[0, 1], work[0, 2] = 0, 0, rows
        return work
    for expert in range(len(bounds) - 1):
        if bounds[expert] < bounds[expert + 1]:
            work[count, 0], work[count, 1], work[count, 2] = expert, bounds[expert], bounds[expert + 1]
            count += 1
    return work[:count]


@numba.njit(error_model="numpy")
def _multiply(x, x_scales, x_sums, panels, lines, bias, work, first, stop, gate, out):
    """One thread's share: the active experts' panels from `first` to `stop`, counted through them all."""
    count, steps, step_size = panels.shape[1:]
    block = max(CACHED_BYTES // (x.shape[1] * x.itemsize * ROWS), 4) * ROWS
    sums = np.empty((ROWS, PANEL), np.float32)
    for item in range(first // count, -(-stop // count)):
        expert, first_row, last_row = work[item, 0], work[item, 1], work[item, 2]
        for top in range(first_row, last_row, block):
            height = min(block, last_row - top)
            tiles = -(-height // ROWS)
            for panel in range(max(first - item * count, 0), min(stop - item * count, count)):
                start = (expert * count + panel) * steps * step_size
                for tile in range(tiles):
                    row = top + height * tile // tiles
                    rows = top + height * (tile + 1) // tiles - row
                    # Each tile fetches its share of the next panel, so that memory is never idle.
                    share = step_size // tiles
                    ahead = (
                        steps * (step_size + tile * share) if tiles > 1 else PREFETCH_BYTES // panels.itemsize
                    )
                    operands = (x, row * x.shape[1], x.shape[1]), (panels, start, step_size), (sums, 0, PANEL)
                    _tile(
                        rows,
                        steps,
                        *operands,
                        (panels, start + ahead, share),
                        lines,
                        x_sums,
                        expert * count + panel,
                        row,
                    )
                    _write(sums, rows, x_scales, bias, gate, out, row, panel)


def _tile(rows, steps, x, weights, sums, ahead, lines, x_sums, panel, row):
    """The float tile, or the integer one with this panel's lines and these rows' sums."""


@overload(_tile, jit_options={"_nrt": False, "error_model": "numpy"})
def _choose_tile(rows, steps, x, weights, sums, ahead, lines, x_sums, panel, row):
    def of_floats(rows, steps, x, weights, sums, ahead, lines, x_sums, panel, row):
        float_tile(rows, steps, x, weights, sums, ahead, False)

    def of_integers(rows, steps, x, weights, sums, ahead, lines, x_sums, panel, row):
        groups = lines.shape[2]
        line, x_sum = (lines, panel * groups * 2 * PANEL, 2 * PANEL), (x_sums, row * groups, groups)
        integer_tile(rows, steps // groups, x, weights, sums, ahead, line, x_sum, groups)

    def of_codes(rows, steps, x, weights, sums, ahead, lines, x_sums, panel, row):
        groups = lines.shape[2]
        line = lines, panel * groups * 2 * PANEL, 2 * PANEL
        coded_tile(rows, steps // groups, x, weights, sums, ahead, line, groups)

    if is_coded(weights[0], lines):
        return of_codes
    return of_floats if lines == types.none else of_integers


@loop
def _write(sums, rows, x_scales, bias, gate, out, first_row, panel):
    for row in range(rows):
        left, right = load(sums, row * PANEL), load(sums, row * PANEL + LANES)
        if x_scales is not None:
            left, right = left * splat(x_scales[first_row + row]), right * splat(x_scales[first_row + row])
        if len(bias):
            left, right = left + load(bias, panel * PANEL), right + load(bias, panel * PANEL + LANES)
        at = (first_row + row) * out.shape[1] + panel * LANES
        if gate[0]:
            exponent = left * (splat(-gate[0]) - splat(gate[1]) * left * left)
            store(out, at, left * right / (splat(1) + exp(exponent)))
        else:
            store(out, at, left)
            store(out, at + out.shape[1] // 2, right)

"""Probabilities times the embedding table, which is read as it lies, so that it needs no second copy."""

import numba
import numpy as np
from numba.extending import overload

from redraft.kernels.cpu.matmul import empty_activations, prepare_activations
from redraft.kernels.cpu.simd import BFLOAT16, BFLOAT16_DOT, loop, parallel_kernel
from redraft.kernels.cpu.tile import PANEL, ROWS, float_tile

TOKENS_AT_ONCE = 256  # so that their panel stays in the first-level cache


@parallel_kernel
def expected(probabilities, table, threads):
    """[rows, vocab] by [vocab, width]. Each thread takes some columns, so none waits for another's sums."""
    width = table.shape[1]
    panels = -(-width // PANEL)
    out = np.empty((len(probabilities), panels * PANEL), np.float32)
    for thread in numba.prange(threads):
        _columns(probabilities, table, panels * thread // threads, panels * (thread + 1) // threads, out)
    return out[:, :width]


@numba.njit(error_model="numpy")
def _columns(probabilities, table, first_panel, stop_panel, out):
    (rows, vocab), width, depth = probabilities.shape, table.shape[1], _depth(table)
    weights = np.zeros(TOKENS_AT_ONCE * PANEL, table.dtype)
    for first in range(0, vocab, TOKENS_AT_ONCE):
        count = min(TOKENS_AT_ONCE, vocab - first)
        chunk = probabilities[:, first : first + count].copy()
        x = empty_activations(chunk, table, None)[0]
        prepare_activations(chunk, 0, rows, table, x, None, None)
        for panel in range(first_panel, stop_panel):
            column = panel * PANEL
            _gather(table, first, count, column, min(PANEL, width - column), depth, weights)
            for row in range(0, rows, ROWS):
                # Each tile fetches the next panel's columns of some of the tokens.
                ahead = table, (first + row // ROWS % depth) * width + column + PANEL, depth * width
                float_tile(
                    min(ROWS, rows - row),
                    -(-count // depth),
                    (x, row * x.shape[1], x.shape[1]),
                    (weights, 0, depth * PANEL),
                    (out, row * out.shape[1] + column, out.shape[1]),
                    ahead,
                    first > 0,
                )


def _depth(table):
    """How many tokens one step of the tile takes."""


@overload(_depth)
def _choose_depth(table):
    depth = 2 if table.dtype == BFLOAT16 and BFLOAT16_DOT else 1
    return lambda table: depth


@loop
def _gather(table, first, count, column, columns, depth, weights):
    """Lays some tokens' columns out as a panel. An odd last token is paired with itself, times zero."""
    for token in range(0, count, depth):
        even, step = table[first + token, column:], weights[token * PANEL :]
        if depth == 1:
            for at in range(columns):
                step[at] = even[at]
        else:
            odd = table[first + min(token + 1, count - 1), column:]
            for at in range(columns):
                step[2 * at], step[2 * at + 1] = even[at], odd[at]

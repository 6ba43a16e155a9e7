"""Brings each expert's positions together, and sums each position's experts again.

A pair is one position with one of its experts, numbered position * top_k + choice.
"""

import numba
import numpy as np

from redraft.kernels.cpu.simd import kernel, loop, parallel_kernel


@kernel
def sort_by_expert(experts, first, count):
    """The pairs that fall on `count` experts from `first`, by expert, and the bounds of each one's."""
    own, bounds = experts.reshape(-1), np.zeros(count + 1, np.int64)
    for expert in own:
        if first <= expert < first + count:
            bounds[expert - first + 1] += 1
    for expert in range(count):
        bounds[expert + 1] += bounds[expert]
    pairs, filled = np.empty(bounds[-1], np.int64), bounds.copy()
    for pair in range(len(own)):
        expert = own[pair] - first
        if 0 <= expert < count:
            pairs[filled[expert]] = pair
            filled[expert] += 1
    return pairs, bounds


@parallel_kernel
def combine(outputs, pairs, weights, threads):
    """Each position's weighted sum of `outputs`, which has a row for each of `pairs`."""
    mixed = np.empty((len(weights), outputs.shape[1]), np.float32)
    for thread in numba.prange(threads):
        first, stop = len(weights) * thread // threads, len(weights) * (thread + 1) // threads
        _combine(outputs, pairs, weights, first, stop, mixed)
    return mixed


@loop
def _combine(outputs, pairs, weights, first, stop, mixed):
    for position in range(first, stop):
        for at in range(mixed.shape[1]):
            mixed[position, at] = 0
    for row in range(len(pairs)):
        position, choice = divmod(pairs[row], weights.shape[1])
        if first <= position < stop:
            weight, output, total = weights[position, choice], outputs[row], mixed[position]
            for at in range(len(total)):
                total[at] += weight * output[at]

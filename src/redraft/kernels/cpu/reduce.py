"""Logits to a token and a confidence for each row, while the row stays in the core's cache."""

import numba
import numpy as np

from redraft.kernels.cpu.simd import (
    LANES,
    exp,
    kernel,
    largest,
    load,
    loop,
    maximum,
    parallel_kernel,
    splat,
    store,
)
from redraft.kernels.sampling import Reduced

RUN = 256  # entries. A row is padded to whole runs, and searched run by run
FIELDS = len(Reduced)
LOWEST = np.float32(-1e30)  # stands for minus infinity, which times 0 would not be 0


@parallel_kernel
def reduce_logits(logits, chosen, temperatures, noise_offsets, noise, with_probabilities, threads):
    """`sampling.reduce_logits` with entropy and margin, for rows that sample from the whole vocabulary.

    `chosen` is what `sampling.choose_tokens` gave, or is empty. So are the sampling arrays if all is greedy.
    """
    out = np.empty((FIELDS, len(logits)), np.float32)
    for thread in numba.prange(threads):
        row, scores = _padded(logits.shape[1]), _padded(logits.shape[1])
        for index in range(thread, len(logits), threads):
            _copy(logits[index], row)
            row[logits.shape[1] :] = -np.inf
            token = top = argmax(row)
            if len(chosen):
                token, top = chosen[0, index], chosen[1, index]
            elif len(temperatures) and temperatures[index] > 0:
                own_noise = noise[int(noise_offsets[index]) :]
                token = _sample(logits[index], row[top], temperatures[index], own_noise, scores)
            _describe(row, token, top, out[:, index])
            if with_probabilities:
                _copy(row, logits[index])
    return out


@numba.njit
def _padded(width):
    row = np.empty(-(-width // RUN) * RUN, np.float32)
    row[width:] = -np.inf
    return row


@loop
def _copy(source, target):
    for at in range(min(len(source), len(target))):
        target[at] = source[at]


@loop
def _peak(row, first, stop):
    peaks = splat(-np.inf)
    for at in range(first, stop, LANES):
        peaks = maximum(load(row, at), peaks)
    return largest(peaks)


@loop
def argmax(row):
    """The first of equals."""
    best, best_run = LOWEST, 0
    for run in range(0, len(row), RUN):
        peak = _peak(row, run, run + RUN)
        if peak > best:
            best, best_run = peak, run
    for at in range(best_run, best_run + RUN):
        if row[at] == best:
            return at
    return 0  # the row is all NaN, which its confidence will show


@numba.njit(error_model="numpy")
def _sample(logits, peak, temperature, noise, scores):
    temperature = max(temperature, np.float32(1e-20))
    for at in range(len(logits)):
        scores[at] = noise[at] + (logits[at] - peak) / temperature
    return argmax(scores)


@numba.njit(error_model="numpy")
def softmax(row):
    """In place. Returns the entropy."""
    peak, lanes = splat(_peak(row, 0, len(row))), np.empty(2 * LANES, np.float32)
    total = weighted = 0.0
    for run in range(0, len(row), RUN):
        totals = gaps = splat(0)
        for at in range(run, run + RUN, LANES):
            gap = load(row, at) - peak
            weights = exp(gap)
            store(row, at, weights)
            totals, gaps = totals + weights, gaps + weights * maximum(gap, splat(LOWEST))
        store(lanes, 0, totals)
        store(lanes, LANES, gaps)
        total, weighted = total + _sum(lanes[:LANES]), weighted + _sum(lanes[LANES:])
    for at in range(0, len(row), LANES):
        store(row, at, load(row, at) * splat(1 / total))
    return np.log(total) - weighted / total


@loop
def _sum(values):
    total = 0.0
    for at in range(len(values)):
        total += values[at]
    return total


@numba.njit(error_model="numpy")
def _describe(row, token, top, out):
    """Leaves probabilities in `row`."""
    out[Reduced.ENTROPY.value] = softmax(row)
    out[Reduced.TOKEN.value], out[Reduced.CONFIDENCE.value] = token, row[token]
    out[Reduced.TOP_TOKEN.value], out[Reduced.TOP_CONFIDENCE.value] = top, row[top]
    top_confidence, row[top] = row[top], 0
    out[Reduced.MARGIN.value] = top_confidence - _peak(row, 0, len(row))
    row[top] = top_confidence


@parallel_kernel
def soft_cap(logits, cap, threads):
    """In place: `reference.soft_cap`."""
    for thread in numba.prange(threads):
        row = _padded(logits.shape[1])
        for index in range(thread, len(logits), threads):
            _copy(logits[index], row)
            for at in range(0, len(row), LANES):
                growth = exp(load(row, at) * splat(2 / cap))
                store(row, at, splat(cap) * (growth - splat(1)) / (growth + splat(1)))
            _copy(row, logits[index])


@kernel
def likeliest(logits, kept, guessed, count):
    """A drafter's `count` best (chances, columns) in each row. `kept` of a row's chance goes to `guessed`."""
    rows, width = logits.shape
    chances, columns = np.empty((rows, count), np.float32), np.empty((rows, count), np.int64)
    for index in range(rows):
        row = _padded(width)
        _copy(logits[index], row)
        softmax(row)
        row *= 1 - kept[index]
        row[guessed[index]] += kept[index]
        for rank in range(count):
            columns[index, rank] = best = argmax(row)
            chances[index, rank], row[best] = row[best], -1
    return chances, columns

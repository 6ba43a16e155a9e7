"""Joins a step's spans into flat arrays, and parts its predictions again, on the host."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Prediction
from redraft.decoding.grid import BlockGrid
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for, slots_at
from redraft.engine.request import Request
from redraft.kernels.sampling import noise_offsets
from redraft.models.config import ModelConfig


class PackedStep(NamedTuple):
    spans: Sequence[Span]
    pages: Sequence[Sequence[int]]  # each span's, in the KV pool
    # For each fed position:
    tokens: Ints
    beliefs: Floats
    positions: Ints
    # For each scored row:
    rows: Ints
    sampling: Floats | None = None  # the rows of `Sampling`; None if every request is greedy
    with_entropy: bool = False  # whether any decoder reads entropy or margin


def pack(canvases: Sequence[Canvas], spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> PackedStep:
    columns, offset = [], 0
    for canvas, span in zip(canvases, spans, strict=True):
        columns.append((*_inputs(canvas, span), span.rows + (offset - span.start)))
        offset += span.stop - span.start
    tokens, beliefs, positions, rows = map(np.concatenate, zip(*columns, strict=True))
    return PackedStep(spans, pages, tokens, beliefs, positions, rows)


def _inputs(canvas: Canvas, span: Span) -> tuple[Ints, Floats, Ints]:
    """The fed tokens, their beliefs and their positions."""
    fed = slice(span.start, span.stop)
    if not (tree := span.tree):
        return canvas.inputs[fed], canvas.beliefs[fed], span.positions()
    tokens = canvas.inputs[fed].copy()
    tokens[-len(tree) :] = tree.tokens
    return tokens, np.ones(len(tokens), np.float32), span.positions()


def slots_of(spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> Ints:
    """Where each fed position's keys and values are written."""
    pairs = zip(spans, pages, strict=True)
    return np.concatenate([slots_at(own, np.arange(span.start, span.stop)) for span, own in pairs])


def tiles_of(spans: Sequence[Span], pages: Sequence[Sequence[int]], size: int) -> Ints:
    """Cuts each span into the runs of positions that attention takes together.

    A row is (first position in the step, positions, where the span's pages begin once all are joined,
    keys that any of the positions sees).
    """
    tiles, offset, base = [], 0, 0
    for span, own in zip(spans, pages, strict=True):
        fed = span.stop - span.start
        for first in range(0, fed, size):
            stop = min(first + size, fed)
            tiles.append((offset + first, stop - first, base, max(span.visible[stop - 1], span.start + stop)))
        offset, base = offset + fed, base + len(own)
    return np.array(tiles)


def pack_text(ids: Sequence[int], config: ModelConfig) -> PackedStep:
    """A finished text with every position scored, under the model's own attention."""
    length, positions = len(ids), np.arange(len(ids))
    grid = BlockGrid(length, 0) if config.attention == "full" else config.block_grid(length)
    span = Span(0, length, grid.end(positions).clip(max=length), positions, grid=grid)
    return pack([Canvas(ids, length, grid, 0)], [span], [range(pages_for(length))])


def pack_requests(batch: Sequence[tuple[Request, Span]]) -> PackedStep:
    requests, spans = zip(*batch, strict=True)
    step = pack(
        [request.canvas for request in requests], spans, [request.pages for request in requests]
    )._replace(with_entropy=any(request.decoder.needs_entropy for request in requests))
    if not any(request.options.temperature for request in requests):
        return step
    return step._replace(
        sampling=np.hstack([sampling_of(request, request.predicted(span)) for request, span in batch])
    )


def row_bounds(spans: Sequence[Span]) -> Iterator[slice]:
    """Each span's share of the step's scored rows."""
    return (slice(*bounds) for bounds in pairwise(accumulate((len(span.rows) for span in spans), initial=0)))


def unpack(reduced: Floats, spans: Sequence[Span]) -> Iterator[Prediction]:
    columns = [*reduced]
    columns[0], columns[2] = reduced[:4:2].astype(np.int64)
    return (Prediction(*(column[rows] for column in columns)) for rows in row_bounds(spans))


def sampling_of(request: Request, positions: Ints) -> Floats:
    """[4, positions]: the fields of `Sampling`."""
    options, canvas = request.options, request.canvas
    columns = np.empty((4, len(positions)), np.float32)  # which holds the integers among these exactly
    columns[:3].T[:] = min(options.temperature, 1e20), options.top_p, min(options.top_k, 2**24)
    columns[3] = noise_offsets(canvas.seed, positions, canvas.remasks[positions])
    return columns

"""Joins a step's spans into flat arrays, and parts its predictions again, on the host."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Prediction
from redraft.decoding.spans import Span
from redraft.engine.request import Request
from redraft.kernels.sampling import noise_offsets
from redraft.models.config import ModelConfig


class PackedStep(NamedTuple):
    spans: Sequence[Span]
    bases: Sequence[int]  # each span's first slot in the KV pool
    # For each fed position:
    tokens: Ints
    beliefs: Floats
    positions: Ints
    slots: Ints
    # For each scored row:
    rows: Ints
    sampling: Floats | None = None  # the rows of `Sampling`; None if every request is greedy
    spread: bool = False  # whether any decoder reads entropy or margin


def pack(canvases: Sequence[Canvas], spans: Sequence[Span], bases: Sequence[int]) -> PackedStep:
    columns, offset = [], 0
    for canvas, span, base in zip(canvases, spans, bases, strict=True):
        fed, positions = slice(span.start, span.stop), np.arange(span.start, span.stop)
        rows = span.rows + (offset - span.start)
        columns.append((canvas.inputs[fed], canvas.beliefs[fed], positions, positions + base, rows))
        offset += len(positions)
    tokens, beliefs, positions, slots, rows = map(np.concatenate, zip(*columns, strict=True))
    return PackedStep(spans, bases, tokens, beliefs, positions, slots, rows)


def pack_text(ids: Sequence[int], config: ModelConfig) -> PackedStep:
    """A finished text with every position scored, under the model's own attention."""
    length, positions, grid = len(ids), np.arange(len(ids)), config.block_grid(len(ids))
    visible = np.full(length, length) if config.attention == "full" else grid.end(positions).clip(max=length)
    return pack([Canvas(ids, length, grid, 0)], [Span(0, length, visible, positions)], [0])


def pack_requests(batch: Sequence[tuple[Request, Span]]) -> PackedStep:
    requests, spans = zip(*batch, strict=True)
    step = pack(
        [request.canvas for request in requests], spans, [request.slots.start for request in requests]
    )._replace(spread=any(request.decoder.reads_spread for request in requests))
    if not any(request.options.temperature for request in requests):
        return step
    return step._replace(sampling=np.hstack([_sampling(request, len(span.rows)) for request, span in batch]))


def unpack(reduced: Floats, batch: Sequence[tuple[Request, Span]]) -> Iterator[Prediction]:
    columns = [*reduced]
    columns[0], columns[2] = reduced[:4:2].astype(np.int64)
    for start, stop in pairwise(accumulate((len(span.rows) for _, span in batch), initial=0)):
        yield Prediction(*(column[start:stop] for column in columns))


def _sampling(request: Request, rows: int) -> Floats:
    options, canvas, positions = request.options, request.canvas, request.read.positions[:rows]
    columns = np.empty((4, rows), np.float32)  # which holds the integers among these exactly
    columns[:3].T[:] = min(options.temperature, 1e20), options.top_p, min(options.top_k, 2**24)
    columns[3] = noise_offsets(canvas.seed, positions, canvas.remasks[positions])
    return columns

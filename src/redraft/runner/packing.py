"""Joins a step's spans into flat arrays, and parts its predictions again, on the host."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Prediction
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for, slots_at
from redraft.engine.request import Request
from redraft.kernels.sampling import Reduced, Sampling, noise_offsets
from redraft.models.config import ModelConfig
from redraft.runner.logit_edits import Edits, edits_of, sampling_temperature
from redraft.runner.self_conditioning import Conditioning


class PackedStep(NamedTuple):
    spans: Sequence[Span]
    pages: Sequence[Sequence[int]]  # each span's, in the KV pool
    tokens: Ints  # [fed positions]
    beliefs: Floats  # [fed positions]
    positions: Ints  # [fed positions]
    rows: Ints  # [scored rows]: which of the fed positions they are
    sampling: Floats | None = None  # [Sampling, scored rows]; None if every request is greedy
    with_entropy: bool = False  # whether any decoder reads entropy or margin
    edits: Edits | None = None  # by scored row
    tempering: Floats | None = None  # [scored rows]: what logits are divided by. See `Read.temperature`
    open: Floats | None = None  # [fed positions]: see `Roles`
    adapted: Floats | None = None
    conditioning: Conditioning | None = None


def pack(canvases: Sequence[Canvas], spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> PackedStep:
    """The spans' fed positions, end to end."""
    inputs = [_inputs(canvas, span) for canvas, span in zip(canvases, spans, strict=True)]
    tokens, beliefs, positions = map(np.concatenate, zip(*inputs, strict=True))
    offsets = accumulate((span.stop - span.start for span in spans), initial=0)
    rows = [span.rows + (offset - span.start) for span, offset in zip(spans, offsets, strict=False)]
    return PackedStep(spans, pages, tokens, beliefs, positions, np.concatenate(rows))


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
    grid = CAUSAL if config.causal_context else grid
    span = Span(0, length, grid.end(positions).clip(max=length), positions, grid=grid)
    return pack([Canvas(ids, length, grid, 0)], [span], [range(pages_for(length))])


def pack_requests(
    batch: Sequence[tuple[Request, Span]], conditioning: Conditioning | None = None
) -> PackedStep:
    requests, spans = zip(*batch, strict=True)
    step = pack([request.canvas for request in requests], spans, [request.pages for request in requests])
    config = requests[0].config
    if config.causal_context:
        adapted = [span if request.read.adapter else span._replace(open_from=None) for request, span in batch]
        step = step._replace(open=open_rows(spans), adapted=open_rows(adapted), conditioning=conditioning)
    return step._replace(
        sampling=_sampling(batch),
        tempering=_tempering(batch),
        with_entropy=any(request.decoder.needs_entropy for request in requests),
        edits=_edits(batch),
    )


def open_rows(spans: Sequence[Span]) -> Floats | None:
    """1 for each fed position that lies in an open window, if any does."""
    if all(span.open_from is None for span in spans):
        return None
    firsts = (span.stop if span.open_from is None else span.open_from for span in spans)
    rows = [np.arange(span.start, span.stop) >= first for span, first in zip(spans, firsts, strict=True)]
    return np.concatenate(rows, dtype=np.float32)


def _tempering(batch: Sequence[tuple[Request, Span]]) -> Floats | None:
    if not any(request.read.temperature for request, _ in batch):
        return None
    temperatures = np.clip([request.read.temperature or 1 for request, _ in batch], 1e-20, 1e20)
    return temperatures.astype(np.float32).repeat([len(span.rows) for _, span in batch])


def _sampling(batch: Sequence[tuple[Request, Span]]) -> Floats | None:
    if not any(sampling_temperature(request) for request, _ in batch):
        return None
    return np.hstack([sampling_of(request, request.predicted(span)) for request, span in batch])


def _edits(batch: Sequence[tuple[Request, Span]]) -> Edits:
    edits, first_row = {}, 0
    for request, span in batch:
        edits.update(edits_of(request, span, first_row))
        first_row += len(span.rows)
    return edits


def sampling_of(request: Request, positions: Ints) -> Floats:
    """[Sampling, positions]. float32 holds the integers among them exactly."""
    options, canvas = request.options, request.canvas
    table = np.empty((len(Sampling._fields), len(positions)), np.float32)
    temperature, top_p, top_k, noise_offset = table
    temperature[:], top_p[:] = sampling_temperature(request), options.top_p
    top_k[:] = min(options.top_k, 2**24)
    noise_offset[:] = noise_offsets(canvas.seed, positions, canvas.remasks[positions])
    return table


def row_bounds(spans: Sequence[Span]) -> Iterator[slice]:
    """Each span's share of the step's scored rows."""
    return (slice(*bounds) for bounds in pairwise(accumulate((len(span.rows) for span in spans), initial=0)))


def unpack(reduced: Floats, spans: Sequence[Span]) -> Iterator[Prediction]:
    """`reduced` is [Reduced, scored rows], perhaps followed by the rows of `top_logprobs`."""
    fields = [*reduced[: len(Reduced)]]
    for tokens in (Reduced.TOKEN, Reduced.TOP_TOKEN):
        fields[tokens] = fields[tokens].astype(np.int64)
    if len(alternatives := reduced[len(Reduced) :]):
        fields.append(alternatives.T.reshape(-1, 2, len(alternatives) // 2))
    return (Prediction(*(field[rows] for field in fields)) for rows in row_bounds(spans))

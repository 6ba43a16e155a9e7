"""What a request asks of its logits besides sampling: penalties, biases, allowed tokens and `min_p`."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.decoding.canvas import Floats, Ints
from redraft.decoding.spans import Span
from redraft.engine.request import Request
from redraft.kernels.sampling import Restriction


class Penalty(NamedTuple):
    tokens: Ints  # each once
    scale: Floats  # divides a positive logit, and multiplies a negative one
    shift: Floats  # is added after that


class RowEdit(NamedTuple):
    penalty: Penalty | None
    # These limit the choice of a token, and leave its probability as it is.
    allowed: bytes | None
    min_gap: float  # how far below the best a logit may lie
    top_logprobs: int


Edits = Mapping[int, RowEdit]  # by row


def sampling_temperature(request: Request) -> float:
    """Where a read has a temperature of its own, the logits have been divided by it before sampling."""
    own = request.read.temperature
    return min(request.options.temperature, 1e20) if own is None else float(own > 0)


def edits_of(request: Request, span: Span, first_row: int) -> dict[int, RowEdit]:
    """For those of the span's scored rows that need any, numbered from `first_row`."""
    options, allowed, count = request.options, request.read.allowed or {}, len(span.rows)
    cuts = options.min_p and sampling_temperature(request)
    changes = options.penalises or options.logit_bias
    rows = range(count) if cuts or changes or options.top_logprobs else [at for at in allowed if at < count]
    if not rows:
        return {}
    gap = -sampling_temperature(request) * math.log(options.min_p) if cuts else math.inf
    penalties = _penalties(request, span) if changes else [None] * count
    return {first_row + at: RowEdit(penalties[at], allowed.get(at), gap, options.top_logprobs) for at in rows}


def _penalties(request: Request, span: Span) -> list[Penalty]:
    """A row is penalised for the decoded tokens to its left, or in a draft, for those of its own branch."""
    options, canvas, bias = request.options, request.canvas, request.options.logit_bias or {}
    positions, nodes = request.predicted(span), span.tree.tokens if span.tree else []
    end = canvas.final if nodes else positions[-1]  # a draft may lie on the canvas while it is checked
    # [earlier]: where the answer's tokens stand, and which they are
    places = np.flatnonzero(~canvas.masked[canvas.prompt_length : end]) + canvas.prompt_length
    places = places if options.penalises else places[:0]
    prompt = canvas.tokens[: canvas.prompt_length if options.repetition_penalty != 1 else 0]
    named = np.array([*nodes, *bias], np.int64)
    tokens = np.unique(np.concatenate([prompt, canvas.tokens[places], named]))

    # [rows, tokens]: each token is counted at the first row to its right, and then summed down the rows.
    counts = np.zeros((len(positions), len(tokens)), np.float32)
    first_rows = np.zeros_like(places) if nodes else positions.searchsorted(places, side="right")
    np.add.at(counts, (first_rows, tokens.searchsorted(canvas.tokens[places])), 1)
    counts = counts.cumsum(axis=0)
    if span.tree:
        for node, parent in enumerate(span.tree.parents):
            counts[node + 1] = counts[parent + 1]
            counts[node + 1, tokens.searchsorted(nodes[node])] += 1

    seen = (counts > 0) | np.isin(tokens, prompt)
    scale = np.where(seen, options.repetition_penalty, 1).astype(np.float32)
    shift = (-options.frequency_penalty * counts - options.presence_penalty * (counts > 0)).astype(np.float32)
    shift[:, tokens.searchsorted(list(bias))] += np.array(list(bias.values()), np.float32)
    return [Penalty(tokens, *row) for row in zip(scale, shift, strict=True)]


def penalise(logits: Tensor, edits: Edits) -> None:
    """In place, on [rows, vocab]."""
    if not (penalties := {row: edit.penalty for row, edit in edits.items() if edit.penalty}):
        return
    rows = np.repeat(list(penalties), [len(each.tokens) for each in penalties.values()])
    columns = (rows, *map(np.concatenate, zip(*penalties.values(), strict=True)))
    at, tokens, scale, shift = (torch.from_numpy(each).to(logits.device) for each in columns)
    chosen = logits[at, tokens]
    logits[at, tokens] = torch.where(chosen > 0, chosen / scale, chosen * scale) + shift


def restriction(logits: Tensor, edits: Edits) -> Restriction | None:
    """`min_p` is measured from the best token that is allowed."""
    limited = {row: edit for row, edit in edits.items() if edit.allowed or edit.min_gap < math.inf}
    if not limited:
        return None
    device, vocab_size = logits.device, logits.shape[1]
    width = -(-vocab_size // 8)
    masks = bytearray().join(
        edit.allowed[:width] if edit.allowed else b"\xff" * width for edit in limited.values()
    )
    octets = torch.frombuffer(masks, dtype=torch.uint8).to(device).int()
    bias = F.embedding(octets, _bias_by_octet(device)).view(len(limited), -1)[:, :vocab_size]
    rows = torch.tensor(list(limited), device=device)
    whole = logits.index_select(0, rows)  # [limited rows, vocab]
    narrowed = bias.add_(whole)
    if min(gaps := [edit.min_gap for edit in limited.values()]) < math.inf:
        floors = narrowed.amax(dim=-1) - torch.tensor(gaps, device=device)
        narrowed.masked_fill_(narrowed < floors[:, None], -torch.inf)
    return Restriction(rows, narrowed, whole)


def top_logprobs(logits: Tensor, edits: Edits, count: int) -> Tensor:
    """[2 * count, rows]: the likeliest tokens, then their log-probabilities, for the rows that ask."""
    found = logits.new_zeros(len(logits), 2 * count)
    if rows := [row for row, edit in edits.items() if edit.top_logprobs]:
        logprobs, tokens = logits[rows].log_softmax(dim=-1).topk(count)
        found[rows] = torch.cat([tokens.float(), logprobs], dim=-1)
    return found.T


@cache
def _bias_by_octet(device: torch.device) -> Tensor:
    """[256, 8]: 0 for each bit that is set, and minus infinity for the others."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.float().log()

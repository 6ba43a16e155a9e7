"""Reduces logits to a token and a confidence for each row."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NOISE_OFFSETS = 2**22


class Reduced(IntEnum):
    """What logits are reduced to: one float32 row for each, in the order of `Prediction`'s fields."""

    TOKEN = 0
    CONFIDENCE = 1
    TOP_TOKEN = 2
    TOP_CONFIDENCE = 3
    # The rest are made only on demand.
    ENTROPY = 4
    MARGIN = 5


class Sampling(NamedTuple):
    """One float32 for each row. Rows at temperature 0 are not sampled."""

    temperature: Tensor
    top_p: Tensor
    top_k: Tensor  # 0 for no limit
    noise_offset: Tensor


class Restriction(NamedTuple):
    """Rows that may choose among some tokens only."""

    rows: Tensor
    narrowed: Tensor  # [rows, vocab]: their logits, with minus infinity for the other tokens
    whole: Tensor  # and as they were


def noise_offsets(seed: int, positions: NDArray[np.int64], remasks: NDArray[np.int64]) -> NDArray[np.int64]:
    """A position draws the same noise at every step and in any batch, until it is re-masked."""
    state = _mix(np.array([seed], np.uint64))
    for part in (positions, remasks):
        state = _mix(state + part.astype(np.uint64))
    return (state % NOISE_OFFSETS).astype(np.int64)


def ban_mask(logits: Tensor, mask_id: int | None) -> None:
    """Every decoder's termination rests on the mask never being predicted."""
    if mask_id is not None:
        logits[:, mask_id] = -torch.inf


def reduce_logits(
    logits: Tensor,
    sampling: Sampling | None,
    mask_id: int | None,
    with_entropy: bool = False,
    restriction: Restriction | None = None,
) -> Tensor:
    """[rows, vocab] to [Reduced, rows], leaving probabilities in `logits`.

    They and the confidences are untempered and unrestricted.
    """
    ban_mask(logits, mask_id)
    tokens, top_tokens = choose_tokens(logits, sampling, restriction)
    probabilities = torch.softmax(logits, dim=-1, out=logits)
    confidence, top_confidence = probabilities.gather(-1, torch.stack([tokens, top_tokens], dim=-1)).T
    columns = [tokens, confidence, top_tokens, top_confidence]
    if with_entropy:
        entropy = torch.special.entr(probabilities).sum(dim=-1)
        columns += [entropy, top_confidence - probabilities.scatter_(-1, top_tokens[:, None], 0).amax(dim=-1)]
        probabilities.scatter_(-1, top_tokens[:, None], top_confidence[:, None])
    return torch.stack(columns)


def choose_tokens(
    logits: Tensor, sampling: Sampling | None, restriction: Restriction | None
) -> tuple[Tensor, Tensor]:
    """Each row's sample, and its top token."""
    if restriction:
        logits.index_copy_(0, restriction.rows, restriction.narrowed)
    top_tokens = _argmax(logits)
    tokens = top_tokens if sampling is None else _sample(logits, top_tokens, sampling)
    if restriction:
        logits.index_copy_(0, restriction.rows, restriction.whole)
    return tokens, top_tokens


def _sample(logits: Tensor, top_tokens: Tensor, sampling: Sampling) -> Tensor:
    """Gumbel-max, so that under the same noise a small change in the logits rarely changes the sample."""
    temperature, top_p, top_k, offsets = sampling
    tempered = (logits - logits.gather(-1, top_tokens[:, None])) / temperature.clamp(min=1e-20)[:, None]
    vocab_size = logits.shape[-1]
    scores = gumbel_table(vocab_size, logits.device).unfold(0, vocab_size, 1)[offsets.long()] + tempered
    tokens = _argmax(scores)
    # Instead of sorting: a winner outside the top-k or top-p rules out all that is no likelier. Draw again.
    rows = ((temperature > 0) & ((top_p < 1) | (top_k > 0))).nonzero()[:, 0]
    while len(rows):
        candidates = tempered[rows]
        likelier = candidates > candidates.gather(-1, tokens[rows, None])
        outside = (top_p[rows] < 1) & ((candidates.softmax(dim=-1) * likelier).sum(dim=-1) >= top_p[rows])
        outside |= (top_k[rows] > 0) & (likelier.sum(dim=-1) >= top_k[rows])
        outside &= likelier.any(dim=-1)
        rows = rows[outside]
        scores[rows] = scores[rows].masked_fill_(~likelier[outside], -torch.inf)
        tokens[rows] = _argmax(scores[rows])
    return torch.where(temperature > 0, tokens, top_tokens)


def _argmax(x: Tensor) -> Tensor:
    # NumPy's is vectorised, and several times faster than torch's on a CPU.
    return torch.from_numpy(x.numpy().argmax(axis=-1)) if x.is_cpu else x.argmax(dim=-1)


@cache
def gumbel_table(vocab_size: int, device: torch.device) -> Tensor:
    """A row's noise is a window into one fixed table, which costs a copy and is the same on any device."""
    table = np.random.default_rng(0).gumbel(size=NOISE_OFFSETS + vocab_size).astype(np.float32)
    return torch.from_numpy(table).to(device)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))

"""Noise that the model's own predictions shape."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from redraft.models.transformer import Transformer
from redraft.training.batch import Noised, collate
from redraft.training.loss import logits_of, rows_at_once
from redraft.training.objectives import Mask, shares


@torch.no_grad()
def roll_out(model: Transformer, examples: Sequence[Noised], seeds: Sequence[int] | None) -> list[Noised]:
    """OPUT's on-policy noise: the current weights' predictions replace every mask.

    They are the argmax, or with `seeds`, one for each example, samples.
    """
    hidden, counts = _at_masks(model, examples)
    if seeds is None:
        guesses = [logits.argmax(dim=-1) for logits in _logits(model, hidden)]
    else:
        generators = (torch.Generator(hidden.device).manual_seed(seed) for seed in seeds)
        guesses = [
            torch.multinomial(logits.softmax(dim=-1), 1, generator=generator)[:, 0]
            for own, generator in zip(hidden.split(counts), generators, strict=True)
            for logits in _logits(model, own)
        ]
    rolled = [example._replace(noisy=example.noisy.copy()) for example in examples]
    for example, own in zip(rolled, torch.cat(guesses).cpu().split(counts), strict=True):
        example.noisy[example.masked] = own.numpy()
    return rolled


@torch.no_grad()
def rehearse(model: Transformer, examples: Sequence[Noised], threshold: float) -> list[Noised]:
    """Unmasks what threshold decoding would commit next, then its fallback, with the true tokens.

    What stays masked is where that decoder hesitates, which random masks seldom single out.
    """
    hidden, counts = _at_masks(model, examples)
    tops = torch.cat([logits.softmax(dim=-1).amax(dim=-1) for logits in _logits(model, hidden)])
    rehearsed = []
    for example, own in zip(examples, tops.cpu().split(counts), strict=True):
        confidence = own.numpy()
        doubtful = np.flatnonzero(example.masked)[confidence < threshold]
        doubtful = doubtful[np.argsort(-confidence[confidence < threshold])]
        _, fallbacks = np.unique(example.grid.end(doubtful), return_index=True)
        masked = np.isin(np.arange(len(example.clean)), np.delete(doubtful, fallbacks))
        noisy, weights = (
            np.where(masked, example.noisy, example.clean),
            shares(masked & (example.weights > 0)),
        )
        rehearsed.append(example._replace(noisy=noisy, masked=masked, weights=weights))
    return rehearsed


@torch.no_grad()
def self_condition(model: Transformer, examples: Sequence[Noised]) -> list[Noised]:
    """Shows each canvas the soft embeddings of a first prediction, as every step but its first sees."""
    hidden, counts = _predicting(
        model, examples, [np.arange(len(each.clean)) >= each.start for each in examples]
    )
    soft = [
        model.embedding.expected(logits_of(model, rows).softmax(dim=-1))
        for rows in hidden.split(rows_at_once(model))
    ]
    pairs = zip(examples, torch.cat(soft).split(counts), strict=True)
    return [example._replace(soft_embeddings=own) for example, own in pairs]


def _at_masks(model: Transformer, examples: Sequence[Noised]) -> tuple[Tensor, list[int]]:
    return _predicting(model, examples, [example.masked for example in examples])


def _predicting(
    model: Transformer, examples: Sequence[Noised], chosen: Sequence[Mask]
) -> tuple[Tensor, list[int]]:
    """The hidden states that predict the chosen positions, and how many each example has."""
    asking = [
        example.supervising(own.astype(np.float64)) for example, own in zip(examples, chosen, strict=True)
    ]
    counts = [int(own.sum()) for own in chosen]
    return collate(asking, model.config, model.frequencies.device).hidden(model)[: sum(counts)], counts


def _logits(model: Transformer, hidden: Tensor) -> Iterator[Tensor]:
    for rows in hidden.split(rows_at_once(model)):
        logits = logits_of(model, rows)
        logits[:, model.config.mask_id] = -torch.inf
        yield logits

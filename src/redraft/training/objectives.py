"""What is masked, what is supervised, and the loss."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

from redraft.grid import BlockGrid
from redraft.models.checkpoint import Checkpoint
from redraft.models.transformer import Transformer
from redraft.training.batch import Batch, Noised, collate
from redraft.training.data import Example
from redraft.training.recipe import Recipe

LOGITS_AT_ONCE = 2**24


def noise(
    example: Example,
    recipe: Recipe,
    grid: BlockGrid,
    reply_end: int,
    checkpoint: Checkpoint,
    rng: np.random.Generator,
) -> Noised:
    """Pads the reply with end tokens to `reply_end` or beyond, and masks part of it."""
    start = example.prompt_length
    supervised_end = max(grid.end(reply_end - 1), len(example.tokens) + recipe.eos_tokens)
    clean = np.full(grid.end(supervised_end - 1), checkpoint.stop_ids[-1])
    clean[: len(example.tokens)] = example.tokens

    masked = np.zeros(len(clean), bool)
    masked[start:] = _draw_masks(np.arange(start, len(clean)), grid, recipe, rng)
    # OPUT supervises unmasked positions too: that is what teaches a model to revise them.
    supervised = masked.copy() if recipe.objective == "masked" else np.arange(len(clean)) >= start
    supervised[supervised_end:] = False
    noisy = np.where(masked, checkpoint.config.mask_id or 0, clean)
    return Noised(clean, noisy, masked, supervised / max(supervised.sum(), 1), start, grid)


def _draw_masks(
    positions: NDArray[np.int64], grid: BlockGrid, recipe: Recipe, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """At one random rate, or in some blocks as a suffix, where no later token gives a result away."""
    low, high = recipe.mask_ratio
    scattered = rng.random(len(positions)) < rng.uniform(low, high)
    ends, block = np.unique(grid.end(positions), return_inverse=True)
    suffix = positions >= (ends - rng.integers(1, grid.size + 1, len(ends)))[block]
    as_suffix = (rng.random(len(ends)) < recipe.suffix_share) | (grid.size == 1)
    if recipe.suffix_gaps and grid.size > 1:
        # Threshold decoding leaves such blocks: a finished start, and a few tokens committed far ahead.
        suffix &= rng.random(len(positions)) >= (recipe.suffix_gaps * rng.random(len(ends)) ** 2)[block]
    return np.where(as_suffix[block], suffix, scattered)


@torch.no_grad()
def roll_out(model: Transformer, examples: Sequence[Noised], seeds: Sequence[int] | None) -> list[Noised]:
    """OPUT's on-policy noise: the current weights' predictions replace every mask.

    They are the argmax, or with `seeds`, one for each example, samples.
    """
    rolled = []
    for index, (example, hidden) in enumerate(zip(examples, _at_masks(model, examples), strict=True)):
        generator = torch.Generator(hidden.device).manual_seed(seeds[index]) if seeds else None
        guesses = [
            torch.multinomial(each, 1, generator=generator)[:, 0] if generator else each.argmax(dim=-1)
            for each in _probabilities(model, hidden)
        ]
        noisy = example.noisy.copy()
        noisy[example.masked] = torch.cat(guesses).cpu().numpy()
        rolled.append(example._replace(noisy=noisy))
    return rolled


@torch.no_grad()
def rehearse(model: Transformer, examples: Sequence[Noised], threshold: float) -> list[Noised]:
    """Unmasks what threshold decoding would commit next, then its fallback, with the true tokens.

    What stays masked is where that decoder hesitates, which random masks seldom single out.
    """
    rehearsed = []
    for example, hidden in zip(examples, _at_masks(model, examples), strict=True):
        confidence = torch.cat([each.amax(dim=-1) for each in _probabilities(model, hidden)]).cpu().numpy()
        doubtful = np.flatnonzero(example.masked)[confidence < threshold]
        doubtful = doubtful[np.argsort(-confidence[confidence < threshold])]
        _, fallbacks = np.unique(example.grid.end(doubtful), return_index=True)
        masked = np.isin(np.arange(len(example.clean)), np.delete(doubtful, fallbacks))
        supervised = masked & (example.weights > 0)
        noisy, weights = np.where(masked, example.noisy, example.clean), supervised / max(supervised.sum(), 1)
        rehearsed.append(example._replace(noisy=noisy, masked=masked, weights=weights))
    return rehearsed


def _at_masks(model: Transformer, examples: Sequence[Noised]) -> Sequence[Tensor]:
    """For each example, the hidden states that predict its masks."""
    asking = [example._replace(weights=example.masked.astype(np.float64)) for example in examples]
    counts = [int(example.masked.sum()) for example in examples]
    return collate(asking, model.config, model.frequencies.device).hidden(model)[: sum(counts)].split(counts)


def _probabilities(model: Transformer, hidden: Tensor) -> Iterator[Tensor]:
    for rows in hidden.split(_rows_at_once(model)):
        logits = model.head(rows)
        logits[:, model.config.mask_id] = -torch.inf
        yield logits.softmax(dim=-1)


def loss(model: Transformer, batch: Batch) -> Tensor:
    """The sum of the examples' losses. Logits are made a few rows at a time, and again for the gradient."""

    def part(hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (F.cross_entropy(model.head(hidden), targets, reduction="none") * weights).sum()

    columns = batch.hidden(model), batch.targets, batch.weights
    *earlier, last = zip(*(column.split(_rows_at_once(model)) for column in columns), strict=True)
    return sum((recompute(part, *rows, use_reentrant=False) for rows in earlier), part(*last))


def _rows_at_once(model: Transformer) -> int:
    return max(LOGITS_AT_ONCE // model.config.vocab_size, 1)

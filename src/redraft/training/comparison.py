"""Compares a trained model with its source, by a loss that favours no objective and no block size.

A token is scored given the true text before it, with the rest of its block masked. That is how decoding
meets it, and in blocks of one it is an autoregressive model's own loss. A model that has no mask sees random
tokens in its place.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from redraft.models.config import ModelConfig
from redraft.models.transformer import Transformer
from redraft.training.batch import Noised, collate
from redraft.training.data import Example
from redraft.training.loss import logits_of, rows_at_once
from redraft.training.trainable_model import TrainableModel

FEWEST_DRAWS, MOST_DRAWS = 8, 64
# A result is called worse only if its loss has risen by more than both of these.
NOTICEABLE_NATS = 0.1
STANDARD_ERRORS = 2

Draw = tuple[Example, NDArray[np.int64]]  # and the positions of it that are scored


def draw_tokens(
    examples: Sequence[Example], configs: Sequence[ModelConfig], examples_trained: int
) -> list[Draw]:
    """Far enough apart that each config scores a draw in one forward. A short run gets fewer draws."""
    rng, draws = np.random.default_rng(0), []
    for index in rng.integers(len(examples), size=min(max(examples_trained, FEWEST_DRAWS), MOST_DRAWS)):
        example = examples[index]
        reply = np.arange(example.prompt_length, len(example.tokens))
        stride = max(len(reply) if config.attention == "full" else config.block_size for config in configs)
        draws.append((example, reply[rng.integers(min(stride, len(reply))) :: stride]))
    return draws


@torch.no_grad()
def next_token_losses(
    trainable: TrainableModel, config: ModelConfig, draws: Sequence[Draw], at_once: int
) -> Tensor:
    """One for each scored token, with the model's weights as they stand and `config`'s attention."""
    noised = [_mask_block_ends(example, scored, config) for example, scored in draws]
    losses = [
        trainable(partial(_losses, examples=noised[start : start + at_once], config=config))
        for start in range(0, len(noised), at_once)
    ]
    trainable.reshard_if_gathered()
    return torch.cat(losses).cpu()


def autoregressive_loss(trainable: TrainableModel, draws: Sequence[Draw], at_once: int) -> float:
    """Of a seeded model's causal rows, over whole replies. In blocks of one, every token is a seed."""
    whole = [(example, np.arange(example.prompt_length, len(example.tokens))) for example, _ in draws]
    config = replace(trainable.model.config, block_size=1)
    return next_token_losses(trainable, config, whole, at_once).mean().item()


def describe_comparison(
    source: str, before: Tensor, after: Tensor, others: Mapping[str, tuple[float, float]]
) -> list[str]:
    """`before` and `after` are next-token losses, and `others` holds the two models' other scores."""
    figures = {"next-token loss": (before.mean().item(), after.mean().item()), **others}
    compared = "; ".join(
        f"{name.replace('_', ' ')} {old:.3f} before, {new:.3f} after" for name, (old, new) in figures.items()
    )
    lines = [f"Compared with its source, {source}: {compared}"]
    rise = after - before
    if rise.mean() > max(NOTICEABLE_NATS, STANDARD_ERRORS * rise.std().item() / math.sqrt(len(rise))):
        lines.append(
            "Warning: the result is worse than its source at predicting this data. "
            "Try more steps or another learning_rate before you use it"
        )
    return lines


def _mask_block_ends(example: Example, scored: NDArray[np.int64], config: ModelConfig) -> Noised:
    grid = config.block_grid(example.prompt_length)
    length = grid.end(len(example.tokens) - 1)
    clean = np.pad(example.tokens.astype(np.int64), (0, length - len(example.tokens)), mode="edge")
    masked, weights = np.zeros(length, bool), np.zeros(length)
    weights[scored] = 1
    for position in scored:
        masked[position : length if config.attention == "full" else grid.end(position)] = True
    random_tokens = np.random.default_rng([*scored, *example.tokens]).integers(config.vocab_size, size=length)
    noisy = np.where(masked, random_tokens if config.mask_id is None else config.mask_id, clean)
    return Noised(clean, noisy, masked, weights, example.prompt_length, grid, windows=grid)


def _losses(model: Transformer, examples: Sequence[Noised], config: ModelConfig) -> Tensor:
    batch, size = collate(examples, config, model.frequencies.device), rows_at_once(model)
    scored = batch.weights > 0
    parts = zip(batch.hidden(model)[scored].split(size), batch.targets[scored].split(size), strict=True)
    return torch.cat([F.cross_entropy(logits_of(model, rows), ids, reduction="none") for rows, ids in parts])

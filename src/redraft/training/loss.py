"""The loss. Logits are made a few rows at a time, and again for the gradient, so are never held whole."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

from redraft.kernels.reference import soft_cap
from redraft.models.transformer import Transformer
from redraft.training.batch import Noised, collate
from redraft.training.recipe import Recipe

LOGITS_AT_ONCE = {"cuda": 2**28, "cpu": 2**25, "mps": 2**25}


def loss(model: Transformer, examples: Sequence[Noised], recipe: Recipe) -> Tensor:
    """The sum of the examples' losses."""
    batch = collate(examples, model.config, model.frequencies.device)
    forces_certainty = recipe.objective == "dparallel"

    def by_row(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = logits_of(model, hidden)
        columns = [F.cross_entropy(logits, targets, reduction="none")]
        if forces_certainty:
            sharpened = (logits / recipe.entropy_temperature).log_softmax(dim=-1)
            columns += [-(sharpened.exp() * sharpened).sum(dim=-1), logits.argmax(dim=-1) == targets]
        return torch.stack(columns)

    size = rows_at_once(model)
    *earlier, last = zip(batch.hidden(model).split(size), batch.targets.split(size), strict=True)
    columns = torch.cat(
        [*(recompute(by_row, *rows, use_reentrant=False) for rows in earlier), by_row(*last)], 1
    )
    weights = batch.weights
    if recipe.focus:
        weights = weights * _chance_of_reaching(columns[0].detach(), examples) ** recipe.focus
    total = (columns[0] * weights).sum()
    if forces_certainty:
        counts = [int((example.weights > 0).sum()) for example in examples]
        for _, entropy, correct in columns[:, : sum(counts)].split(counts, dim=1):
            total = total + recipe.entropy_weight * (entropy * correct).sum() / correct.sum().clamp(min=1)
    return total


def _chance_of_reaching(losses: Tensor, examples: Sequence[Noised]) -> Tensor:
    """The probability of all that comes before each position in its window.

    A draft is rolled back from its first doubtful token on, so little is gained by predicting past one.
    """
    ends = [example.windows.end(np.flatnonzero(example.weights)) for example in examples]
    depths = np.concatenate([np.arange(len(own)) - np.searchsorted(own, own) for own in ends])
    openings = np.arange(len(losses)) - np.pad(depths, (0, len(losses) - len(depths)))
    before = losses.double().cumsum(0) - losses
    return (before[torch.from_numpy(openings)] - before).exp().float()


def logits_of(model: Transformer, hidden: Tensor) -> Tensor:
    """`model.logits`, but with its product in the run's precision."""
    return soft_cap(F.linear(hidden, model.head.weight).float(), model.config.logit_cap)


def rows_at_once(model: Transformer) -> int:
    return max(LOGITS_AT_ONCE[model.frequencies.device.type] // model.config.vocab_size, 1)

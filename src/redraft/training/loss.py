"""The loss. Logits are made a few rows at a time, and again for the gradient, so are never held whole."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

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
    total = (columns[0] * batch.weights).sum()
    if forces_certainty:
        counts = [int((example.weights > 0).sum()) for example in examples]
        for _, entropy, correct in columns[:, : sum(counts)].split(counts, dim=1):
            total = total + recipe.entropy_weight * (entropy * correct).sum() / correct.sum().clamp(min=1)
    return total


def logits_of(model: Transformer, hidden: Tensor) -> Tensor:
    return F.linear(hidden, model.head.weight).float()


def rows_at_once(model: Transformer) -> int:
    return max(LOGITS_AT_ONCE[model.frequencies.device.type] // model.config.vocab_size, 1)

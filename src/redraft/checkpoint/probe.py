"""Whether a model has learnt anything, which decides if a wrong guess at its traits could do harm.

The traits themselves cannot be measured so: a wider view helps to fill masks, however a model was trained.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.weights import Weights
from redraft.decoding.canvas import Ints
from redraft.models.config import ModelConfig
from redraft.models.families import Names

LARGEST_PROBED = 20_000_000  # parameters; nobody keeps a larger model with random weights
MASK_EVERY = 4
TRAINED_BELOW = 0.9  # of a blind guess's loss
SAMPLE_TEXT = (
    "Sam has 30 stamps. He loses 12 stamps. Then he buys 5 more stamps. How many stamps does he have now?\n"
    "Sam starts with 30 stamps. He loses 12, so he has 18 left. Now he has 23 stamps. The answer is 23."
)


def is_small(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return sum(map(math.prod, shapes.values())) <= LARGEST_PROBED


@torch.no_grad()
def predicts_text(config: ModelConfig, names: Names, weights: Weights, ids: list[int]) -> bool:
    """Whether it fills masks in `ids` better than a blind guess does."""
    model = load_model(config, names, weights, torch.device("cpu"), torch.float32)
    tokens, positions = torch.tensor(ids).clamp(max=config.vocab_size - 1), np.arange(len(ids))
    ends = config.block_grid(0).end(positions)
    starts = ends - config.block_size
    if config.attention == "full":
        starts, ends = np.zeros_like(ends), np.full_like(ends, len(ids))
    masks = torch.arange(MASK_EVERY, len(ids), MASK_EVERY)
    noisy = tokens.index_fill(0, masks, config.mask_id or 0)
    attends = [partial(_attend, starts, ends)] * config.layers
    hidden = model(noisy, None, torch.from_numpy(positions), attends, masks - int(config.shift))
    loss = F.cross_entropy(model.logits(hidden), tokens[masks]).item()
    return loss < TRAINED_BELOW * math.log(config.vocab_size)


def _attend(starts: Ints, ends: Ints, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """`starts` and `ends` are those of each position's block."""
    keys = np.arange(len(k))
    visible = torch.from_numpy((keys > starts[:, None] - (window or np.inf)) & (keys < ends[:, None]))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # [heads, positions, head_dim]
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)

"""Lays noised examples out for one forward of the transformer.

A block-causal example is fed twice, as [clean ; noisy]. A noisy block sees what it will when it is decoded:
itself, the earlier noisy blocks of its window, and the clean blocks before that. Copies that nothing reads
are left out, namely the prompt's noisy blocks and the last clean window. A bidirectional example is its
noisy copy alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redraft.decoding.grid import BlockGrid
from redraft.models.config import ModelConfig
from redraft.models.transformer import Transformer
from redraft.training.attention import attention_for, length_multiple


class Noised(NamedTuple):
    clean: NDArray[np.int64]
    noisy: NDArray[np.int64]
    masked: NDArray[np.bool_]
    weights: NDArray[np.float64]  # each position's share of the example's loss
    start: int  # nothing before this is noised or supervised
    grid: BlockGrid
    windows: BlockGrid  # runs of whole blocks that are decoded together


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [examples * length]
    positions: Tensor
    key_ranges: (
        Tensor  # [3, examples, length]: a query sees the keys below the first, and from second to third
    )
    # One entry for each supervised position, then padding of weight 0:
    rows: Tensor  # the output that predicts it
    targets: Tensor
    weights: Tensor

    def hidden(self, model: Transformer) -> Tensor:
        attends = [attention_for(self.key_ranges, model.config)] * len(model.layers)
        return model(self.tokens, None, self.positions, attends, self.rows)


def collate(examples: Sequence[Noised], config: ModelConfig, device: torch.device) -> Batch:
    laid_out = [_lay_out(example, config) for example in examples]
    longest = max(inputs.shape[1] for inputs, _ in laid_out)
    length = _round_up(longest, length_multiple(longest, config, device))
    padded = np.zeros((5, len(examples), length), np.int64)
    padded[3], padded[4] = np.arange(length), np.arange(length) + 1  # padding sees only itself
    for index, (inputs, outputs) in enumerate(laid_out):
        padded[:, index, : inputs.shape[1]] = inputs
        outputs[0] += index * length
    weights = np.concatenate([example.weights[example.weights > 0] for example in examples])
    spare = (0, _round_up(len(weights), 128) - len(weights))
    scored = np.pad(np.hstack([outputs for _, outputs in laid_out]), [(0, 0), spare])
    fed, read, shares = (
        torch.from_numpy(each).to(device, non_blocking=device.type == "cuda")
        for each in (padded, scored, np.pad(weights, spare).astype(np.float32))
    )
    return Batch(fed[0].flatten(), fed[1].flatten(), fed[2:], read[0], read[1], shares)


def _round_up(size: int, multiple: int) -> int:
    """Kernels are built for each new shape, so fewer shapes make a faster run."""
    return max(-(-size // multiple), 1) * multiple


def _lay_out(example: Noised, config: ModelConfig) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Inputs as (token, position, the three of `key_ranges`) and outputs as (row, target)."""
    length, grid, windows = len(example.clean), example.grid, example.windows
    if config.attention == "full":
        grid = windows = BlockGrid(length, 0)
    clean, noisy = np.arange(windows.start(length - 1)), np.arange(grid.start(example.start), length)
    offset = len(clean) - noisy[0]  # from a position to its noisy copy
    opening = np.maximum(windows.end(noisy) - windows.size, noisy[0])
    nothing = np.zeros_like(clean)
    inputs = np.hstack(
        [
            [example.clean[clean], clean, grid.end(clean), nothing, nothing],
            [example.noisy[noisy], noisy, opening, opening + offset, grid.end(noisy) + offset],
        ]
    )
    supervised = np.flatnonzero(example.weights)
    rows = supervised + offset
    if config.shift:
        # A window's first token is predicted from the finished block before it: the clean copy.
        rows = np.where(opening[supervised - noisy[0]] == supervised, supervised, rows) - 1
        if windows.size == 1:  # which is next-token prediction, and reads no noisy copy
            inputs = inputs[:, : len(clean)]
    return inputs, np.stack([rows, example.clean[supervised]])

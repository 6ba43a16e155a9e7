"""Lays noised examples out for one forward of the transformer.

A block-causal example is fed twice, as [clean ; noisy]: a noisy block sees itself and the clean blocks
before it, as it will when it is decoded. Copies that nothing reads are left out, namely the prompt's
noisy blocks and the last clean one. A bidirectional example is its noisy copy alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from redraft.grid import BlockGrid
from redraft.models.config import ModelConfig
from redraft.models.transformer import Transformer

CLEAN, NOISY, PADDING = 0, 1, 2


class Noised(NamedTuple):
    clean: NDArray[np.int64]
    noisy: NDArray[np.int64]
    masked: NDArray[np.bool_]
    weights: NDArray[np.float64]  # each position's share of the example's loss
    prompt_length: int
    grid: BlockGrid


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [examples * length]
    positions: Tensor
    visible: Tensor  # [examples, 1, length, length]
    # One entry for each supervised position, then padding of weight 0:
    rows: Tensor  # the output that predicts it
    targets: Tensor
    weights: Tensor

    def hidden(self, model: Transformer) -> Tensor:
        bias = torch.where(self.visible, 0.0, -torch.inf).to(torch.bfloat16)
        attends = [partial(_attend, bias)] * len(model.layers)
        return model(self.tokens, None, self.positions, attends, self.rows)


def collate(examples: Sequence[Noised], config: ModelConfig, device: torch.device) -> Batch:
    laid_out = [_lay_out(example, config) for example in examples]
    length = _round_up(max(inputs.shape[1] for inputs, _ in laid_out), 16)
    padded = np.zeros((4, len(examples), length), np.int64)
    padded[3] = PADDING
    for index, (inputs, outputs) in enumerate(laid_out):
        padded[:, index, : inputs.shape[1]] = inputs
        outputs[0] += index * length
    tokens, positions, blocks, kinds = torch.from_numpy(padded).to(device)
    weights = np.concatenate([example.weights[example.weights > 0] for example in examples])
    spare = (0, _round_up(len(weights), 128) - len(weights))
    weights = np.pad(weights, spare)
    rows, targets = torch.from_numpy(np.pad(np.hstack([each for _, each in laid_out]), [(0, 0), spare])).to(
        device
    )
    return Batch(
        tokens.flatten(),
        positions.flatten(),
        _visibility(blocks, kinds),
        rows,
        targets,
        torch.from_numpy(weights).to(device, torch.float32),
    )


def _round_up(size: int, multiple: int) -> int:
    """Kernels are built for each new shape, so fewer shapes make a faster run."""
    return max(-(-size // multiple), 1) * multiple


def _lay_out(example: Noised, config: ModelConfig) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Inputs as (token, position, block, kind) and outputs as (row, target)."""
    length = len(example.clean)
    grid = example.grid if config.attention == "block_causal" else BlockGrid(length, 0)
    clean_end, noisy_start = grid.start(length - 1), grid.start(example.prompt_length)
    tokens = np.concatenate([example.clean[:clean_end], example.noisy[noisy_start:]])
    positions = np.concatenate([np.arange(clean_end), np.arange(noisy_start, length)])
    kinds = np.where(np.arange(len(tokens)) < clean_end, CLEAN, NOISY)

    supervised = np.flatnonzero(example.weights)
    rows = supervised - noisy_start + clean_end
    if config.shift:
        # A block's first token is predicted from the finished block before it: the clean copy.
        rows = np.where(grid.end(supervised - 1) == supervised, supervised - 1, rows - 1)
    inputs = np.stack([tokens, positions, grid.end(positions), kinds])
    return inputs, np.stack([rows, example.clean[supervised]])


def _visibility(blocks: Tensor, kinds: Tensor) -> Tensor:
    same_copy = kinds[:, :, None] == kinds[:, None, :]
    same_block = blocks[:, :, None] == blocks[:, None, :]
    earlier_clean = (blocks[:, :, None] > blocks[:, None, :]) & (kinds == CLEAN)[:, None, :]
    return ((same_copy & same_block) | earlier_clean)[:, None]


def _attend(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if torch.compiler.is_compiling() and q.is_cpu:
        # Compiled, this is twice as fast as the CPU's fused kernel in bfloat16.
        mixed = ((q * q.shape[-1] ** -0.5) @ k.mT + bias).float().softmax(dim=-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
    return mixed.transpose(1, 2).flatten(0, 1)

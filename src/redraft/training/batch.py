"""Lays noised examples out for one forward of the transformer.

A block-causal example is fed twice, as [clean ; noisy]. A noisy block sees what it will when it is decoded:
itself, the earlier noisy blocks of its window, and the clean blocks before that. Copies that nothing reads
are left out, namely the prompt's noisy blocks and the last clean window. A bidirectional example is its
noisy copy alone.

Where finished text is causal, so is the clean copy, and its rows may be supervised too, on the next token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.models.config import ModelConfig
from redraft.models.roles import NO_ROLES, Roles
from redraft.models.transformer import Transformer
from redraft.training.attention import attention_for, length_multiple

SCORED_MULTIPLE = 128


class Noised(NamedTuple):
    """One example. Each array is [its length]."""

    clean: Ints
    noisy: Ints
    masked: NDArray[np.bool_]
    weights: NDArray[np.float64]  # each position's share of the example's loss
    start: int  # nothing before this is noised or supervised
    grid: BlockGrid
    windows: BlockGrid  # runs of whole blocks that are decoded together
    causal_weights: NDArray[np.float64] = np.zeros(0)  # the same for the autoregressive loss, if there is one
    soft_embeddings: Tensor | None = None  # [positions from `start` on, hidden]: of a first prediction

    def supervising(self, weights: NDArray[np.float64]) -> "Noised":
        """With these weights, and no autoregressive loss."""
        return self._replace(weights=weights, causal_weights=np.zeros(0))


class Layout(NamedTuple):
    """One example as it is fed. An index counts along the fed sequence, and a position along the text."""

    tokens: Ints  # [fed]
    positions: Ints  # [fed]
    key_ranges: Ints  # [3, fed]; see `Batch`
    rows: Ints  # [supervised]: the index whose output predicts each target
    targets: Ints  # [supervised]
    noisy_from: int  # the index at which the noisy copy starts


@dataclass(frozen=True)
class Batch:
    roles: Roles
    tokens: Tensor  # [examples * length]
    positions: Tensor  # [examples * length]
    # [3, examples, length]. A query sees the keys below the first index, and from the second to the third.
    key_ranges: Tensor
    # Each is [scored]: the examples' supervised positions, then their causal ones, then padding of weight 0.
    rows: Tensor  # the output that predicts it
    targets: Tensor
    weights: Tensor

    def hidden(self, model: Transformer) -> Tensor:
        attends = [attention_for(self.key_ranges, model.config)] * len(model.layers)
        return model(self.tokens, None, self.positions, attends, self.rows, roles=self.roles)


def collate(examples: Sequence[Noised], config: ModelConfig, device: torch.device) -> Batch:
    layouts = [_lay_out(example, config) for example in examples]
    longest = max(len(layout.tokens) for layout in layouts)
    length = _round_up(longest, length_multiple(longest, config, device))
    tokens, positions, key_ranges = _pad_inputs(layouts, length)

    denoised, causal = [], []  # (rows, targets, weights) of each example
    for index, (example, layout) in enumerate(zip(examples, layouts, strict=True)):
        first, at = index * length, np.flatnonzero(example.causal_weights)
        denoised.append((first + layout.rows, layout.targets, example.weights[example.weights > 0]))
        causal.append((first + at - 1, example.clean[at], example.causal_weights[at]))
    rows, targets, weights = map(_join_scored, zip(*denoised, *causal, strict=True))

    arrays = (tokens.ravel(), positions.ravel(), key_ranges, rows, targets, weights.astype(np.float32))
    tensors = (torch.from_numpy(each).to(device, non_blocking=device.type == "cuda") for each in arrays)
    return Batch(_roles(examples, layouts, length, config, device), *tensors)


def _roles(
    examples: Sequence[Noised],
    layouts: Sequence[Layout],
    length: int,
    config: ModelConfig,
    device: torch.device,
) -> Roles:
    """The noisy copy's rows are the open ones."""
    if not config.self_conditioning_width:
        return NO_ROLES
    is_open = torch.zeros(len(examples), length, 1, device=device)
    # Zeros rather than None, so that every process has a gradient for the same weights.
    soft = torch.zeros(len(examples), length, config.hidden_size, device=device)
    for index, (example, layout) in enumerate(zip(examples, layouts, strict=True)):
        noisy = slice(layout.noisy_from, len(layout.tokens))
        is_open[index, noisy] = 1
        if example.soft_embeddings is not None:
            soft[index, noisy] = example.soft_embeddings
    return Roles(open=is_open.flatten(0, 1), soft_embeddings=soft.flatten(0, 1))


def _pad_inputs(layouts: Sequence[Layout], length: int) -> tuple[Ints, Ints, Ints]:
    """Tokens and positions as [examples, length], and key ranges as [3, examples, length]."""
    tokens, positions = np.zeros((2, len(layouts), length), np.int64)
    key_ranges = np.zeros((3, len(layouts), length), np.int64)
    key_ranges[1], key_ranges[2] = np.arange(length), np.arange(length) + 1  # padding sees only itself
    for index, layout in enumerate(layouts):
        fed = len(layout.tokens)
        tokens[index, :fed] = layout.tokens
        positions[index, :fed] = layout.positions
        key_ranges[:, index, :fed] = layout.key_ranges
    return tokens, positions, key_ranges


def _join_scored(parts: Sequence[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(parts)
    return np.pad(joined, (0, _round_up(len(joined), SCORED_MULTIPLE) - len(joined)))


def _round_up(size: int, multiple: int) -> int:
    """Kernels are built for each new shape, so fewer shapes make a faster run."""
    return max(-(-size // multiple), 1) * multiple


def _lay_out(example: Noised, config: ModelConfig) -> Layout:
    length, grid, windows = len(example.clean), example.grid, example.windows
    if config.attention == "full":
        grid = windows = BlockGrid(length, 0)

    # Which positions each copy holds. In the clean copy, which comes first, they are also the indices.
    last_causal_target = np.flatnonzero(example.causal_weights).max(initial=0)
    clean = np.arange(max(windows.start(length - 1), last_causal_target))  # [clean]
    noisy = np.arange(grid.start(example.start), length)  # [noisy]
    to_noisy_index = len(clean) - noisy[0]

    # A clean query sees the clean copy to the end of its own block, and no second range.
    empty = np.zeros_like(clean)
    clean_ranges = np.stack([(CAUSAL if config.causal_context else grid).end(clean), empty, empty])
    # A noisy one sees the clean copy before its window, then the noisy copy to the end of its own block.
    window_starts = np.maximum(windows.end(noisy) - windows.size, noisy[0])  # [noisy]
    # After causal text, the whole window is one block.
    ends = np.minimum(windows.end(noisy), length) if config.causal_context else grid.end(noisy)
    noisy_ranges = np.stack(
        [window_starts, window_starts + to_noisy_index, ends + to_noisy_index]
    )  # [3, noisy]

    supervised = np.flatnonzero(example.weights)  # [supervised]
    rows = supervised + to_noisy_index
    if config.shift or config.seeded:
        # A window's first token is predicted from the finished block before it: the clean copy.
        opens_window = window_starts[supervised - noisy[0]] == supervised
        rows = np.where(opens_window, supervised - 1, rows - config.shift)
        if windows.size == 1:  # which is next-token prediction, and reads no noisy copy
            noisy, noisy_ranges = noisy[:0], noisy_ranges[:, :0]

    return Layout(
        tokens=np.concatenate([example.clean[clean], example.noisy[noisy]]),
        positions=np.concatenate([clean, noisy]),
        key_ranges=np.hstack([clean_ranges, noisy_ranges]),
        rows=rows,
        targets=example.clean[supervised],
        noisy_from=len(clean),
    )

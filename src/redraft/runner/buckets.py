"""Fixed buffers for each size of step, since a CUDA graph replays fixed shapes at fixed addresses."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from redraft.decoding.canvas import Floats, Ints
from redraft.kernels.sampling import Sampling
from redraft.runner.packing import PackedStep, slots_of


class Bucket(NamedTuple):
    positions: int
    rows: int
    tiles: int


def bucket_of(step: PackedStep, tiles: Ints) -> Bucket:
    positions = _round_up(len(step.tokens), 16)
    return Bucket(
        positions, min(_round_up(len(step.rows), 32), positions), 1 << (len(tiles) - 1).bit_length()
    )


def serving_buckets(most_positions: int, tile_size: int) -> list[Bucket]:
    """For each number of positions, one that holds any step, and one with only the tiles of whole blocks."""
    buckets = set()
    for positions in {_round_up(size, 16) for size in range(16, most_positions + 16, 16)}:
        for tiles in (positions, 2 * -(-positions // min(tile_size, 32))):
            buckets.add(Bucket(positions, positions, 1 << (tiles - 1).bit_length()))
    return sorted(buckets, reverse=True)  # the largest first, whose memory the others then reuse


def smallest_holding(needed: Bucket, buckets: Iterable[Bucket]) -> Bucket | None:
    return min((bucket for bucket in buckets if all(map(operator.ge, bucket, needed))), default=None)


def _round_up(size: int, least: int) -> int:
    """Up to 128 a step is bound by reading weights and padding is free. Beyond, it is held to a quarter."""
    power = max(1 << (size - 1).bit_length(), least)
    stride = power if power <= 128 else max(power // 8, 64)
    return max(-(-size // stride), 1) * stride


class StepBuffers:
    """All of a step's inputs lie in one buffer, so that they reach the device in one copy."""

    def __init__(self, bucket: Bucket, device: torch.device, hidden_size: int, dtype: torch.dtype) -> None:
        fed, rows = bucket.positions, bucket.rows
        sizes = [fed, fed, fed, fed, fed, fed, rows, 4 * rows, 3 * bucket.tiles]
        pinned = device.type == "cuda"
        self._staged = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=pinned)
        self._host = [part.numpy() for part in self._staged.split(sizes)]
        self._inputs = torch.zeros_like(self._staged, device=device)
        (
            self.tokens,
            beliefs,
            self.positions,
            self.slots,
            self.visible,
            self.ancestors,
            self.rows,
            sampling,
            tiles,
        ) = self._inputs.split(sizes)
        self.beliefs, self.tiles = beliefs.view(torch.float32), tiles.view(-1, 3)
        self.sampling = Sampling(*sampling.view(torch.float32).view(4, -1))
        self.reduced = torch.zeros(6, rows, device=device)
        self.hidden = torch.empty(rows, hidden_size, device=device, dtype=dtype)
        self._returned = torch.zeros(6, rows, pin_memory=pinned)

    def clear(self) -> None:
        """To padding, which has no slot, and so writes no keys or values."""
        self._staged.numpy().fill(0)
        self._host[3].fill(-1)

    def load(self, step: PackedStep, tiles: Ints) -> None:
        tokens, beliefs, positions, slots, visible, ancestors, rows, sampling, tile_table = self._host
        fed, scored = len(step.tokens), len(step.rows)
        self.clear()
        tokens[:fed], positions[:fed], rows[:scored] = step.tokens, step.positions, step.rows
        beliefs.view(np.float32)[:fed] = step.beliefs
        slots[:fed] = slots_of(step.spans, step.pages)
        np.concatenate([span.visible for span in step.spans], out=visible[:fed])
        if any(span.tree for span in step.spans):
            ancestors[:fed] = np.concatenate([span.ancestors() for span in step.spans])
        tile_table.reshape(-1, 3)[: len(tiles)] = tiles
        if step.sampling is not None:
            sampling.view(np.float32).reshape(4, -1)[:, :scored] = step.sampling

    def send(self) -> None:
        self._inputs.copy_(self._staged, non_blocking=True)

    def fetch(self) -> None:
        self._returned.copy_(self.reduced, non_blocking=True)

    def read(self, rows: int) -> Floats:
        """The step's one wait for the device."""
        if self.reduced.is_cuda:
            torch.cuda.current_stream().synchronize()
        return self._returned.numpy()[:, :rows].copy()

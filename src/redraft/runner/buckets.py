"""Fixed buffers for each size of step, since a CUDA graph replays fixed shapes at fixed addresses."""

import operator
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Floats, Ints
from redraft.kernels.gpu.attention import FEW_KEYS
from redraft.kernels.sampling import Reduced, Sampling
from redraft.runner.packing import PackedStep, slots_of

PER_POSITION = (
    "tokens", "beliefs", "positions", "slots", "visible", "ancestors", "block_starts", "open", "adapted",
)  # fmt: skip
LARGEST_GRAPH = 2048  # positions; beyond, launches are a small share of the step
SHORT_STEP = 128  # up to this many positions, a step is bound by reading weights and padding is free


class Bucket(NamedTuple):
    """A bucket holds any step that needs no more of each."""

    positions: int
    rows: int
    tiles: int
    many_keys: bool = True  # whether attention may split its keys
    adapted: bool = False  # whether the draft adapter is multiplied


def bucket_of(step: PackedStep, tiles: Ints) -> Bucket:
    """`tiles` are as `tiles_of` gives them."""
    # A lone request repeats its sizes, and the largest steps have no graph. A batch needs fewer sizes.
    closely = len(step.spans) == 1 or len(step.tokens) > LARGEST_GRAPH
    positions = _round_up(len(step.tokens), 16, closely)
    return Bucket(
        positions,
        min(_round_up(len(step.rows), 32, closely), positions),
        1 << (len(tiles) - 1).bit_length(),
        positions > SHORT_STEP or max(tiles[:, 3].tolist()) > FEW_KEYS,
        step.adapted is not None,
    )


def serving_buckets(most_positions: int, tile_size: int, has_adapter: bool) -> list[Bucket]:
    """For each number of positions, one that holds any step, and quicker ones for the usual steps."""
    buckets = set()
    for positions in {_round_up(size, 16) for size in range(16, most_positions + 16, 16)}:
        any_tiles, of_whole_blocks = positions, 2 * -(-positions // min(tile_size, 32))
        buckets.add(Bucket(positions, positions, 1 << (any_tiles - 1).bit_length(), True, has_adapter))
        tiles = 1 << (of_whole_blocks - 1).bit_length()
        for many_keys, adapted in product({True, positions > SHORT_STEP}, {has_adapter, False}):
            buckets.add(Bucket(positions, positions, tiles, many_keys, adapted))
    return sorted(buckets, reverse=True)  # the largest first, whose memory the others then reuse


def smallest_holding(needed: Bucket, buckets: Iterable[Bucket]) -> Bucket | None:
    return min((bucket for bucket in buckets if all(map(operator.ge, bucket, needed))), default=None)


def _round_up(size: int, least: int, closely: bool = False) -> int:
    """Beyond a short step, padding is held to a quarter, or `closely` to a sixteenth or 64 positions."""
    power = max(1 << (size - 1).bit_length(), least)
    stride = power if power <= SHORT_STEP else max(power // (32 if closely else 8), 64)
    return max(-(-size // stride), 1) * stride


class StepBuffers:
    """All of a step's inputs lie in one buffer, so that they reach the device in one copy."""

    def __init__(self, bucket: Bucket, device: torch.device, hidden_size: int, dtype: torch.dtype) -> None:
        self.bucket = bucket
        fed, rows, pinned = bucket.positions, bucket.rows, device.type == "cuda"
        sizes = dict.fromkeys(PER_POSITION, fed) | {
            "rows": rows,
            "tempering": rows,
            "sampling": len(Sampling._fields) * rows,
            "tiles": 3 * bucket.tiles,
        }
        self._staged = torch.zeros(sum(sizes.values()), dtype=torch.int32, pin_memory=pinned)
        self._inputs = torch.zeros_like(self._staged, device=device)
        self._host = {name: part.numpy() for name, part in _parts(self._staged, sizes).items()}

        parts = _parts(self._inputs, sizes)
        self.tokens, self.beliefs, self.positions = parts["tokens"], parts["beliefs"], parts["positions"]
        self.slots, self.visible, self.ancestors = parts["slots"], parts["visible"], parts["ancestors"]
        self.block_starts, self.rows, self.tiles = parts["block_starts"], parts["rows"], parts["tiles"]
        self.sampling, self.tempering = Sampling(*parts["sampling"]), parts["tempering"]
        self.open, self.adapted = parts["open"][:, None], parts["adapted"][:, None]
        # In a self-conditioned model: the soft embeddings shown to each position, and made by each row.
        self.soft_shown: Tensor | None = None
        self.soft_made: Tensor | None = None

        self.reduced = torch.zeros(len(Reduced), rows, device=device)
        self.hidden = torch.empty(rows, hidden_size, device=device, dtype=dtype)
        self._returned = torch.zeros(len(Reduced), rows, pin_memory=pinned)

    def clear(self) -> None:
        """To padding, which has no slot, and so writes no keys or values."""
        self._staged.numpy().fill(0)
        self._host["slots"].fill(-1)
        self._host["tempering"].fill(1)

    def load(self, step: PackedStep, tiles: Ints, with_block_starts: bool) -> None:
        host, spans, fed, scored = self._host, step.spans, len(step.tokens), len(step.rows)
        self.clear()
        host["tokens"][:fed] = step.tokens
        host["beliefs"][:fed] = step.beliefs
        host["positions"][:fed] = step.positions
        host["slots"][:fed] = slots_of(spans, step.pages)
        host["visible"][:fed] = np.concatenate([span.visible for span in spans])
        if any(span.tree for span in spans):
            host["ancestors"][:fed] = np.concatenate([span.ancestors() for span in spans])
        if with_block_starts:
            host["block_starts"][:fed] = np.concatenate([span.block_starts() for span in spans])
        host["rows"][:scored] = step.rows
        host["tiles"][: len(tiles)] = tiles[:, :3]
        for name, values in (("open", step.open), ("adapted", step.adapted), ("tempering", step.tempering)):
            if values is not None:
                host[name][: len(values)] = values
        if step.sampling is not None:
            host["sampling"][:, :scored] = step.sampling

    def send(self) -> None:
        self._inputs.copy_(self._staged, non_blocking=True)

    def fetch(self) -> None:
        self._returned.copy_(self.reduced, non_blocking=True)

    def read(self, rows: int) -> Floats:
        """The step's one wait for the device."""
        if self.reduced.is_cuda:
            torch.cuda.current_stream().synchronize()
        return self._returned.numpy()[:, :rows].copy()


def _parts(buffer: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    """Views of an int32 buffer, each with its own type and shape."""
    parts = dict(zip(sizes, buffer.split(list(sizes.values())), strict=True))
    return parts | {
        **{name: parts[name].view(torch.float32) for name in ("beliefs", "open", "adapted", "tempering")},
        "sampling": parts["sampling"].view(torch.float32).view(len(Sampling._fields), -1),
        "tiles": parts["tiles"].view(-1, 3),
    }

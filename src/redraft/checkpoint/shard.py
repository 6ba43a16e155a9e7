"""One rank's share of a model that is split over several devices.

Attention is split by head, dense MLPs by width, and routed experts whole. Each attention and MLP then gives
a partial output, which the ranks sum. All hold the embedding, norms and routers, and the first the head.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from redraft.checkpoint.layout import Piece
from redraft.errors import require
from redraft.models.config import ModelConfig


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def check(self, config: ModelConfig) -> None:
        most = min(config.heads, config.moe.experts if config.moe else config.heads)
        possible = [
            ranks
            for ranks in range(1, most + 1)
            if not config.heads % ranks and not (config.kv_heads % ranks and ranks % config.kv_heads)
        ]
        require(
            self.ranks in possible,
            f"this model's heads cannot be split {self.ranks} ways; "
            f"tensor_parallel may be {', '.join(map(str, possible))}",
        )

    def of(self, count: int) -> range:
        """Never empty: with more ranks than KV heads, neighbours hold the same one."""
        first = count * self.rank // self.ranks
        return range(first, max(count * (self.rank + 1) // self.ranks, first + 1))

    def narrow(self, config: ModelConfig) -> ModelConfig:
        moe = config.moe
        if moe and self.ranks > 1:
            shared_width = moe.shared_width and len(self.of(moe.shared_width))
            moe = replace(moe, held=self.of(moe.experts), shared_width=shared_width)
        return replace(
            config,
            heads=len(self.of(config.heads)),
            kv_heads=len(self.of(config.kv_heads)),
            mlp_width=len(self.of(config.mlp_width)),
            moe=moe,
        )

    def pieces(
        self, key: str, shape: tuple[int, ...], whole: list[Piece], config: ModelConfig
    ) -> list[Piece]:
        """What to read for this rank's part of the whole model's tensor `key`."""
        axis, kept = self._kept(key, shape, config)
        if sum(map(len, kept)) == shape[axis]:
            return whole
        return [part for piece in whole for part in _within(piece, axis, shape[axis], kept)]

    def _kept(self, key: str, shape: tuple[int, ...], config: ModelConfig) -> tuple[int, list[range]]:
        """The axis along which the tensor is cut, and the stretches that this rank joins."""

        def heads(count: int, after: int = 0) -> range:
            own = self.of(count)
            return range((after + own.start) * config.head_dim, (after + own.stop) * config.head_dim)

        match key.split(".")[-2]:
            case "qkv":
                queries, keys = config.heads, config.kv_heads
                return 0, [heads(queries), heads(keys, queries), heads(keys, queries + keys)]
            case "out":
                return 1, [heads(config.heads)]
            case "gate_up":
                gate = self.of(width := shape[0] // 2)
                return 0, [gate, range(width + gate.start, width + gate.stop)]
            case "down":
                return 1, [self.of(shape[1])]
            case "experts_gate_up" | "experts_down":
                return 0, [self.of(shape[0])]
        return 0, [range(shape[0])]


WHOLE = Shard()


def _within(piece: Piece, axis: int, length: int, kept: list[range]) -> Iterator[Piece]:
    """The parts of a piece that lie in `kept`, each placed where it falls once those are joined."""
    region = [*piece.region, slice(None)][: max(len(piece.region), axis + 1)]
    index = region[axis]
    covered = range(index, index + 1) if isinstance(index, int) else range(length)[index]
    joined = 0
    for stretch in kept:
        first, stop = max(stretch.start, covered.start), min(stretch.stop, covered.stop)
        at, joined = joined + first - stretch.start, joined + len(stretch)
        if first >= stop:
            continue
        if isinstance(index, int):  # one expert, stored by itself
            yield Piece(piece.name, (at, *region[1:]))
        else:
            region[axis] = slice(at, at + stop - first)
            part = (*[slice(None)] * axis, slice(first - covered.start, stop - covered.start))
            yield Piece(piece.name, tuple(region), part)

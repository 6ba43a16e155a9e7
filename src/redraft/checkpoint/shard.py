"""One rank's share of a model that is split over several devices.

Attention is split by head, dense MLPs by width, and routed experts whole. Each attention and MLP then gives
a partial output, which the ranks sum. All hold the embedding, norms and routers, and the first the head.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from redraft.checkpoint.layout import Piece
from redraft.errors import require
from redraft.models.config import LayerSpec, ModelConfig
from redraft.models.layers import Projection
from redraft.models.transformer import Transformer

Sizes = TypeVar("Sizes", ModelConfig, LayerSpec)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def check(self, config: ModelConfig) -> None:
        specs = config.layer_specs
        possible = [
            ranks for ranks in range(1, specs[0].heads + 1) if all(_splits(spec, ranks) for spec in specs)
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
        width = config.self_conditioning_width
        return replace(
            self._narrow(config),
            custom_layers=tuple(map(self._narrow, config.custom_layers)),
            self_conditioning_width=width and len(self.of(width)),
        )

    def _narrow(self, sizes: Sizes) -> Sizes:
        moe = sizes.moe
        if moe and self.ranks > 1:
            shared_width = moe.shared_width and len(self.of(moe.shared_width))
            moe = replace(moe, held=self.of(moe.experts), shared_width=shared_width)
        return replace(
            sizes,
            heads=len(self.of(sizes.heads)),
            kv_heads=len(self.of(sizes.kv_heads)),
            mlp_width=len(self.of(sizes.mlp_width)),
            moe=moe,
        )

    def pieces(self, model: Transformer, key: str, whole: list[Piece]) -> list[Piece]:
        """What to read for this rank's part of the whole model's tensor `key`."""
        path, _, kind = key.rpartition(".")
        module = model.get_submodule(path)
        if not isinstance(module, Projection):
            return whole
        axis, kept = self._kept(path, module.weight_shape, model.config)
        length = getattr(module, kind).shape[axis]
        if sum(map(len, kept)) == length:
            return whole
        return [part for piece in whole for part in _within(piece, axis, length, kept)]

    def _kept(self, path: str, shape: tuple[int, ...], config: ModelConfig) -> tuple[int, list[range]]:
        """The axis along which the module's weight is cut, and the stretches that this rank joins."""

        def heads(spec: LayerSpec, count: int, after: int = 0) -> range:
            own = self.of(count)
            return range((after + own.start) * spec.head_dim, (after + own.stop) * spec.head_dim)

        match path.split("."):
            case ["layers", index, "attention", "out" | "adapter_down"]:
                spec = config.layer_specs[int(index)]
                return 1, [heads(spec, spec.heads)]
            case ["layers", index, "attention", "qkv"]:
                spec = config.layer_specs[int(index)]
                queries, keys = spec.heads, spec.kv_heads
                values = [] if spec.values_from_keys else [heads(spec, keys, queries + keys)]
                return 0, [heads(spec, queries), heads(spec, keys, queries), *values]
            case [*_, "gate_up"]:
                gate = self.of(width := shape[0] // 2)
                return 0, [gate, range(width + gate.start, width + gate.stop)]
            case [*_, "down"]:
                return 1, [self.of(shape[1])]
            case [*_, "experts_gate_up" | "experts_down"]:
                return 0, [self.of(shape[0])]
        return 0, [range(shape[0])]


WHOLE = Shard()


def _splits(spec: LayerSpec, ranks: int) -> bool:
    kv_heads_split = not spec.kv_heads % ranks or not ranks % spec.kv_heads
    return not spec.heads % ranks and kv_heads_split and (not spec.moe or ranks <= spec.moe.experts)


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
            yield piece._replace(region=(at, *region[1:]))
        else:
            region[axis] = slice(at, at + stop - first)
            part = (*[slice(None)] * axis, slice(first - covered.start, stop - covered.start))
            yield piece._replace(region=tuple(region), part=part)

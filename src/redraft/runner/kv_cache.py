"""The KV pool, and attention over it in plain PyTorch."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for, slots_at
from redraft.kernels import PAGE
from redraft.models.config import ModelConfig
from redraft.models.ops import LayerKV
from redraft.runner.packing import slots_of


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.kv_width * dtype.itemsize


class KVPool:
    """Slots in pages of PAGE. On a CPU, they take memory only once written."""

    def __init__(self, config: ModelConfig, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.tokens, self.device, self.dtype = config, tokens, device, dtype
        kv_shapes = [(spec.kv_heads, spec.head_dim) for spec in config.layer_specs]
        shapes = {kv: (count, *self.layer_shape(*kv)) for kv, count in Counter(kv_shapes).items()}
        sizes = [prod(shape) for shape in shapes.values()]
        self.memory = self.empty(sum(sizes))
        # The layers of each (kv_heads, head_dim) lie together, so that one call copies slots in them all.
        self.stacks = {
            kv: part.view(shapes[kv]) for kv, part in zip(shapes, self.memory.split(sizes), strict=True)
        }
        unassigned = {kv: iter(stack) for kv, stack in self.stacks.items()}
        self.layers = [next(unassigned[kv]) for kv in kv_shapes]

    def layer_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return 2, pages_for(self.tokens) * PAGE, kv_heads, head_dim

    def empty(self, size: int) -> Tensor:
        return torch.empty(size, device=self.device, dtype=self.dtype)

    def copy(self, sources: Ints, targets: Ints) -> None:
        for stack in self.stacks.values():
            stack[:, :, targets] = stack[:, :, sources]

    def read(self, layer: int, pages: Sequence[int], length: int) -> Tensor:
        """[2, length, kv_heads, head_dim]: the keys, already rotated, and the values."""
        return self.layers[layer][:, slots_at(pages, np.arange(length))]

    def for_step(self, spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> list[LayerKV]:
        """For each layer: write the fed positions' keys and values, then attend span by span."""
        slots = torch.from_numpy(slots_of(spans, pages)).to(self.device)
        lengths = [span.stop - span.start for span in spans]
        views = {
            window: [self._view(span, own, window) for span, own in zip(spans, pages, strict=True)]
            for window in {spec.window for spec in self.config.layer_specs}
        }

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
            keys, values = layer[0], layer[1]
            keys.index_copy_(0, slots, k.to(keys.dtype))
            values.index_copy_(0, slots, v.to(keys.dtype))
            q, keys, values = (x.transpose(0, 1)[None] for x in (q.to(keys.dtype), keys, values))
            mixed = [
                F.scaled_dot_product_attention(
                    queries, keys[:, :, seen], values[:, :, seen], bias, enable_gqa=True
                ).transpose(1, 2)
                for queries, (seen, bias) in zip(q.split(lengths, dim=2), views[window], strict=True)
            ]
            return (torch.cat(mixed, dim=1) if len(mixed) > 1 else mixed[0])[0]

        return [partial(attend, layer) for layer in self.layers]

    def _view(
        self, span: Span, pages: Sequence[int], window: int | None
    ) -> tuple[slice | Tensor, Tensor | None]:
        """The slots that the span attends to, and a bias if its positions do not all see them all."""
        first = max(min(span.block_starts().min() - window + 1, span.start), 0) if window else 0
        keys = np.arange(first, max(int(span.visible[-1]), span.stop))
        slots = slots_at(pages, keys)
        in_a_row = (np.diff(slots) == 1).all()  # which needs no copy
        seen = slice(slots[0], slots[-1] + 1) if in_a_row else torch.from_numpy(slots).to(self.device)
        if span.visible[0] > keys[-1] and not window:
            return seen, None
        hidden = torch.from_numpy(_hidden_keys(span, keys, window)).to(self.device)
        return seen, self.memory.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _hidden_keys(span: Span, keys: Ints, window: int | None) -> NDArray[np.bool_]:
    """[positions, keys]: what each fed position may not see."""
    hidden, nodes = keys >= span.visible[:, None], len(span.tree or ())
    if nodes:
        hidden[:, -nodes:] = span.ancestors()[:, None] >> np.arange(nodes) & 1 == 0
    if window:
        positions = np.concatenate([keys[:-nodes], span.positions()[-nodes:]]) if nodes else keys
        hidden |= positions <= span.block_starts()[:, None] - window
    return hidden

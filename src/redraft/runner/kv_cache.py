"""The KV pool, and attention over it in plain PyTorch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for, slots_at
from redraft.kernels import PAGE
from redraft.models.config import ModelConfig
from redraft.models.ops import LayerKV
from redraft.runner.packing import slots_of


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize


class KVPool:
    """Slots in pages of PAGE. On a CPU, they take memory only once written."""

    def __init__(self, config: ModelConfig, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.tokens, self.device, self.dtype = config, tokens, device, dtype
        self.allocate()

    def allocate(self) -> None:
        config = self.config
        shape = config.layers, 2, pages_for(self.tokens) * PAGE, config.kv_heads, config.head_dim
        self.memory = torch.empty(shape, device=self.device, dtype=self.dtype)
        self.layers = [tuple(layer) for layer in self.memory]

    def copy(self, sources: Ints, targets: Ints) -> None:
        self.memory[:, :, targets] = self.memory[:, :, sources]

    def read(self, layer: int, pages: Sequence[int], length: int) -> Tensor:
        """[2, length, kv_heads, head_dim]: the keys, already rotated, and the values."""
        return self.memory[layer][:, slots_at(pages, np.arange(length))]

    def for_step(self, spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> list[LayerKV]:
        """For each layer: write the fed positions' keys and values, then attend span by span."""
        slots = torch.from_numpy(slots_of(spans, pages)).to(self.device)
        lengths = [span.stop - span.start for span in spans]
        views = [self._view(span, own) for span, own in zip(spans, pages, strict=True)]

        def attend(keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys.index_copy_(0, slots, k.to(keys.dtype))
            values.index_copy_(0, slots, v.to(keys.dtype))
            q, keys, values = (x.transpose(0, 1)[None] for x in (q.to(keys.dtype), keys, values))
            mixed = [
                F.scaled_dot_product_attention(
                    queries, keys[:, :, seen], values[:, :, seen], bias, enable_gqa=True
                ).transpose(1, 2)
                for queries, (seen, bias) in zip(q.split(lengths, dim=2), views, strict=True)
            ]
            return (torch.cat(mixed, dim=1) if len(mixed) > 1 else mixed[0])[0]

        return [partial(attend, *layer) for layer in self.layers]

    def _view(self, span: Span, pages: Sequence[int]) -> tuple[slice | Tensor, Tensor | None]:
        """The slots that the span attends to, and a bias if its positions do not all see them all."""
        length = max(int(span.visible[-1]), span.stop)
        slots = slots_at(pages, np.arange(length))
        in_a_row = (np.diff(slots) == 1).all()  # which needs no copy
        seen = slice(slots[0], slots[0] + length) if in_a_row else torch.from_numpy(slots).to(self.device)
        if span.visible[0] == length:
            return seen, None
        hidden = np.arange(length) >= span.visible[:, None]  # [positions, keys]
        if span.tree:
            hidden[:, -len(span.tree) :] = span.ancestors()[:, None] >> np.arange(len(span.tree)) & 1 == 0
        mask = torch.from_numpy(hidden).to(self.device)
        return seen, self.memory.new_zeros(hidden.shape).masked_fill_(mask, -torch.inf)

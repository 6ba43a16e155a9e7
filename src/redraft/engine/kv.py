"""The KV pool, and attention over it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.decoding.spans import Span
from redraft.models.config import ModelConfig
from redraft.models.transformer import Attend


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize


class KVPool:
    """Position p of a request lies in slot base + p. On a CPU, slots take memory only once written."""

    def __init__(self, config: ModelConfig, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self.memory = torch.empty(
            config.layers, 2, tokens, config.kv_heads, config.head_dim, device=device, dtype=dtype
        )
        self.layers = [tuple(layer) for layer in self.memory]

    def attends(self, spans: Sequence[Span], bases: Sequence[int], slots: Tensor) -> list[Attend]:
        """For each layer: write the fed positions' keys and values to `slots`, then attend span by span."""
        lengths = [span.stop - span.start for span in spans]
        views = [
            (slice(base, base + int(span.visible[-1])), self._bias(span))
            for span, base in zip(spans, bases, strict=True)
        ]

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

    def _bias(self, span: Span) -> Tensor | None:
        if span.visible[0] == span.visible[-1]:
            return None
        hidden = torch.from_numpy(np.arange(span.visible[-1]) >= span.visible[:, None]).to(self.memory.device)
        return self.memory.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

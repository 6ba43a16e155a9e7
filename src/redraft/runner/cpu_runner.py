"""The CPU fast path: the model's operations on Numba kernels, with activations as NumPy arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.decoding.spans import Span
from redraft.decoding.tree import MOST_NODES
from redraft.engine.pages import pages_for
from redraft.kernels import PAGE
from redraft.kernels.cpu import attention, pointwise, soft_embedding
from redraft.kernels.cpu.packing import Array, aligned_empty, as_array
from redraft.kernels.cpu.threads import thread_count
from redraft.kernels.cpu.tile import PANEL
from redraft.models.config import Activation
from redraft.models.layers import Embedding, RMSNorm
from redraft.models.ops import LayerKV, Ops, Rotation
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import slots_of, tiles_of

TILE_QUERIES, FEW_TILE_QUERIES = 64, 24
NO_GAIN = np.zeros(0, np.float32)


class PanelKVPool(KVPool):
    """Keys and values as `kernels.cpu.attention` lays them out."""

    def layer_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return pages_for(self.tokens), kv_heads, 2, PAGE, -(-head_dim // PANEL) * PANEL

    def empty(self, size: int) -> Tensor:
        return aligned_empty((size,), self.dtype)

    @cached_property
    def _arrays(self) -> list[Array]:
        return [as_array(layer) for layer in self.layers]

    @cached_property
    def _heads_sharing(self) -> int:
        return max(spec.heads // spec.kv_heads for spec in self.config.layer_specs)

    def copy(self, sources: Ints, targets: Ints) -> None:
        for (_, head_dim), stack in self.stacks.items():
            attention.copy_slots(as_array(stack), head_dim, sources, targets)

    def read(self, layer: int, pages: Sequence[int], length: int) -> Tensor:
        keys, values = self.layers[layer][list(pages)].flatten(3).unbind(dim=2)
        keys = keys.unflatten(2, (PAGE // PANEL, -1, PANEL)).permute(0, 2, 4, 1, 3).flatten(0, 2)
        values = values.unflatten(2, (-1, PAGE, PANEL)).permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
        return torch.stack([keys, values])[:, :length, :, : self.config.layer_specs[layer].head_dim]

    def for_step(self, spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> list[LayerKV]:
        visible = np.concatenate([span.visible for span in spans])
        # A short step is cut finer, or its few tiles would not share out evenly among the threads.
        queries = TILE_QUERIES if len(visible) > MOST_NODES + 1 else FEW_TILE_QUERIES
        step = (
            np.concatenate(pages),
            slots_of(spans, pages),
            # Only a layer with a window reads these.
            np.concatenate([span.block_starts() for span in spans]) if self.config.has_windows else visible,
            visible,
            np.concatenate([span.ancestors() for span in spans]),
            tiles_of(spans, pages, max(queries // self._heads_sharing, 1)),
        )
        return [(layer, *step) for layer in self._arrays]


class CpuOps(Ops):
    """For a model whose linear modules are `Packed`."""

    def from_torch(self, x: Tensor) -> Array:
        return x.contiguous().numpy()

    def to_torch(self, x: Array) -> Tensor:
        return torch.from_numpy(x)

    def norm(self, module: RMSNorm, x: Array) -> Array:
        return pointwise.rms_norm(x, module.gain.numpy(), module.eps)

    def linear(self, module: Any, x: Array) -> Array:
        return module.matrix.multiply(x)

    def gated_linear(self, module: Any, x: Array, activation: Activation) -> Array:
        if activation == "silu":
            return module.matrix.multiply(x, gated=True)
        return pointwise.geglu(module.matrix.multiply(x))

    def attend(self, module: Any, qkv: Array, rotation: Rotation, kv: LayerKV) -> Array:
        spec, (cos, sin, query_gain) = module.spec, rotation
        gains = (
            (module.q_norm.gain.numpy(), module.k_norm.gain.numpy()) if spec.qk_norm else (NO_GAIN, NO_GAIN)
        )
        query_gain = NO_GAIN if query_gain is None else query_gain.ravel()
        return attention.attend(
            qkv, spec.heads, spec.head_dim, spec.query_scale, spec.window or 0,
            (*gains, spec.value_norm, module.eps), (cos[:, 0], sin[:, 0], query_gain), *kv, thread_count(),
        )  # fmt: skip

    def soft_embed(self, module: Embedding, probabilities: Tensor) -> Tensor:
        mixed = soft_embedding.expected(probabilities.numpy(), as_array(module.weight), thread_count())
        return torch.from_numpy(mixed * np.float32(module.scale))


class CpuRunner(ModelRunner):
    name = "Numba kernels"
    ops_type = CpuOps

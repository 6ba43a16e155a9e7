"""The CPU fast path: the model's operations on Numba kernels, with activations as NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for
from redraft.kernels import PAGE
from redraft.kernels.cpu import attention, pointwise
from redraft.kernels.cpu.packing import Array, aligned_empty, as_array
from redraft.kernels.cpu.threads import thread_count
from redraft.kernels.cpu.tile import PANEL
from redraft.models.layers import RMSNorm
from redraft.models.ops import LayerKV, Ops
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import slots_of, tiles_of

NO_GAINS = (np.zeros(0, np.float32), np.zeros(0, np.float32))


class PanelKVPool(KVPool):
    """Keys and values as `kernels.cpu.attention` lays them out."""

    def allocate(self) -> None:
        config = self.config
        width = -(-config.head_dim // PANEL) * PANEL
        shape = config.layers, pages_for(self.tokens), config.kv_heads, 2, PAGE, width
        self.memory = aligned_empty(shape, self.dtype)
        self._layers = as_array(self.memory)

    def copy(self, sources: Ints, targets: Ints) -> None:
        attention.copy_slots(self._layers, self.config.head_dim, sources, targets)

    def read(self, layer: int, pages: Sequence[int], length: int) -> Tensor:
        keys, values = self.memory[layer, list(pages)].flatten(3).unbind(dim=2)
        keys = keys.unflatten(2, (PAGE // PANEL, -1, PANEL)).permute(0, 2, 4, 1, 3).flatten(0, 2)
        values = values.unflatten(2, (-1, PAGE, PANEL)).permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
        return torch.stack([keys, values])[:, :length, :, : self.config.head_dim]

    def for_step(self, spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> list[LayerKV]:
        tile_positions = max(attention.TILE_QUERIES * self.config.kv_heads // self.config.heads, 1)
        step = (
            np.concatenate(pages),
            slots_of(spans, pages),
            np.concatenate([span.visible for span in spans]),
            np.concatenate([span.ancestors() for span in spans]),
            tiles_of(spans, pages, tile_positions),
        )
        return [(layer, *step) for layer in self._layers]


class CpuOps(Ops):
    """For a model whose linear modules are `Packed`."""

    def from_torch(self, x: Tensor) -> Array:
        return x.contiguous().numpy()

    def to_torch(self, x: Array) -> Tensor:
        return torch.from_numpy(x)

    def norm(self, module: RMSNorm, x: Array) -> Array:
        return pointwise.rms_norm(x, module.weight.numpy(), module.eps)

    def linear(self, module: Any, x: Array) -> Array:
        return module.matrix.multiply(x)

    def gated_linear(self, module: Any, x: Array) -> Array:
        return module.matrix.multiply(x, gated=True)

    def attend(self, module: Any, qkv: Array, rotation: Any, kv: LayerKV) -> Array:
        gains, eps = NO_GAINS, 0.0
        if isinstance(module.q_norm, RMSNorm):
            gains, eps = (module.q_norm.weight.numpy(), module.k_norm.weight.numpy()), module.q_norm.eps
        cos, sin = rotation
        return attention.attend(qkv, module.head_dim, gains, eps, cos[:, 0], sin[:, 0], *kv, thread_count())


class CpuRunner(ModelRunner):
    name = "Numba kernels"
    ops_type = CpuOps

"""The few operations that a layer is made of. A back end overrides them; these are plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from redraft.kernels import reference
from redraft.models.config import Activation
from redraft.models.layers import Embedding, Projection, RMSNorm

if TYPE_CHECKING:
    from redraft.models.transformer import MoE, SelfAttention

# [positions, width], in whatever form a back end's operations hand to one another.
Activations = Any
# Where one layer's queries find their keys and values. For plain PyTorch, an `Attend`.
LayerKV = Any
# (queries, keys, values, the layer's window) -> [positions, heads, head_dim], the shape of the first three
Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines, each [positions, 1, rotary_dim]


@dataclass
class Ops:
    """Differentiable, and the reference for the other back ends."""

    # On a shard, whose attentions and MLPs give only their part of each output.
    sum_over_shards: Callable[[Tensor], Tensor] | None = None

    def from_torch(self, x: Tensor) -> Activations:
        return x

    def to_torch(self, x: Activations) -> Tensor:
        return x

    def embed(self, module: Embedding, tokens: Tensor, beliefs: Tensor | None) -> Activations:
        return self.from_torch(module(tokens, beliefs))

    def norm(self, module: RMSNorm, x: Activations) -> Activations:
        return module(x)

    def linear(self, module: Projection, x: Activations) -> Activations:
        return module(x)

    def gated_linear(self, module: Projection, x: Activations, activation: Activation) -> Activations:
        return reference.glu(module(x), activation)

    def output_linear(self, module: Projection, x: Activations) -> Activations:
        """A product that only `add` or `add_normed` will read."""
        return self.linear(module, x)

    def attend(self, module: "SelfAttention", qkv: Activations, rotation: Any, kv: LayerKV) -> Activations:
        q, k, v = qkv.unflatten(-1, (sum(module.head_counts), -1)).split(module.head_counts, dim=1)
        q = reference.rotate(module.q_norm(q), *rotation)
        k = reference.rotate(module.k_norm(k), *rotation)
        spec = module.spec
        return kv(q if spec.query_scale == 1 else q * spec.query_scale, k, v, spec.window).flatten(1)

    def experts(self, module: "MoE", x: Activations) -> Activations:
        """The routed experts' weighted sum."""
        return self.from_torch(module.mix(self.to_torch(x)))

    def select(self, x: Activations, rows: Activations) -> Activations:
        return x[rows]

    def add(self, residual: Activations, *updates: Activations) -> Activations:
        return residual + self._total(updates)

    def add_normed(self, norm: RMSNorm, residual: Activations, *updates: Activations) -> Activations:
        """The norm is of the whole update, and so comes after the sum over shards."""
        return residual + self.norm(norm, self._total(updates))

    def _total(self, updates: tuple[Activations, ...]) -> Activations:
        update = sum(updates[1:], updates[0])
        if self.sum_over_shards:
            update = self.from_torch(self.sum_over_shards(self.to_torch(update)))
        return update


PLAIN = Ops()

"""The few operations that a layer is made of. A back end overrides them; these are plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from redraft.kernels import reference
from redraft.models.config import Activation
from redraft.models.layers import Embedding, OutputScale, Projection, RMSNorm

if TYPE_CHECKING:
    from redraft.models.feed_forward import MoE
    from redraft.models.transformer import MLPBesideExpertsLayer, SelfAttention

# [positions, width], in whatever form a back end's operations hand to one another.
Activations = Any
# Where one layer's queries find their keys and values. For plain PyTorch, an `Attend`.
LayerKV = Any
# (queries, keys, values, the layer's window) -> [positions, heads, head_dim], the shape of the first three
Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


class Rotation(NamedTuple):
    """What RoPE does at each position."""

    cos: Activations  # [positions, 1, rotary_dim]
    sin: Activations
    query_gain: Activations = None  # [positions, 1, 1], in a model whose queries grow with their position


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
        """A product that only `add` or `total` will read."""
        return self.linear(module, x)

    def attend(
        self, module: "SelfAttention", qkv: Activations, rotation: Rotation, kv: LayerKV
    ) -> Activations:
        spec, (cos, sin, query_gain) = module.spec, rotation
        heads = qkv.unflatten(-1, (sum(module.head_counts), -1)).split(module.head_counts, dim=1)
        q = reference.rotate(module.q_norm(heads[0]), cos, sin)
        k = reference.rotate(module.k_norm(heads[1]), cos, sin)
        v = reference.rms_norm(heads[-1], None, module.eps) if spec.value_norm else heads[-1]
        q = q if query_gain is None else q * query_gain
        return kv(q if spec.query_scale == 1 else q * spec.query_scale, k, v, spec.window).flatten(1)

    def adapt(self, module: "SelfAttention", mixed: Activations, adapted: Tensor) -> Activations:
        """What the draft adapter adds to an attention's output, on the rows where `adapted` is 1."""
        assert module.adapter
        narrow = self.scale_rows(self.linear(module.adapter_down, mixed), adapted * module.adapter.scale)
        return self.output_linear(module.adapter_up, narrow)

    def moe(self, module: "MoE", x: Activations, blocks: Tensor | None) -> list[Activations]:
        """The routed experts and the shared one, which a back end may multiply together."""
        routed = self.experts(module, x, x, blocks)
        return [routed] if module.shared is None else [routed, *module.shared(x, self)]

    def moe_with_own_norms(self, layer: "MLPBesideExpertsLayer", x: Activations) -> list[Activations]:
        """`moe`, from the residual stream."""
        assert layer.mlp.shared
        inputs = self.norm(layer.experts_norm, x), self.norm(layer.router_norm, x)
        return [self.experts(layer.mlp, *inputs, None), *layer.mlp.shared(self.norm(layer.mlp_norm, x), self)]

    def experts(
        self, module: "MoE", x: Activations, router_input: Activations, blocks: Tensor | None
    ) -> Activations:
        """The routed experts' weighted sum."""
        return self.from_torch(module.mix(self.to_torch(x), self.to_torch(router_input), blocks))

    def select(self, x: Activations, rows: Activations) -> Activations:
        return x[rows]

    def scale_rows(self, x: Activations, factors: Tensor) -> Activations:
        """Of a stream, or of a product's output."""
        return x * self.from_torch(factors)

    def scale_output(self, module: OutputScale, x: Activations, open_rows: Tensor | None) -> Activations:
        return self.scale_rows(x, module(open_rows))

    def normalise_rows(self, x: Activations, chosen: Tensor, eps: float) -> Activations:
        """A norm with no gain, on the rows of a stream where `chosen` is 1."""
        rows = self.to_torch(x)
        return self.from_torch(torch.where(chosen > 0, reference.rms_norm(rows, None, eps), rows))

    def stream(self, x: Tensor) -> Activations:
        """In the form of the residual stream, which is what `norm` reads."""
        return self.from_torch(x)

    def total(self, *updates: Activations) -> Activations:
        """Their sum, over all shards too, as a stream of its own."""
        update = sum(updates[1:], updates[0])
        if self.sum_over_shards:
            update = self.from_torch(self.sum_over_shards(self.to_torch(update)))
        return update

    def add(self, residual: Activations, *updates: Activations) -> Activations:
        return residual + self.total(*updates)

    def add_normed(self, norm: RMSNorm, residual: Activations, stream: Activations) -> Activations:
        """A residual of None is zeros."""
        normed = self.norm(norm, stream)
        return normed if residual is None else residual + normed

    def soft_embed(self, module: Embedding, probabilities: Tensor) -> Tensor:
        return module.expected(probabilities)


PLAIN = Ops()

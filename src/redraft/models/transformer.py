"""The one transformer, for every family, for inference and for training.

It sees a flat list of positions. Who attends to whom is the caller's business: see `LayerKV`.
How each operation is computed is a back end's: see `Ops`. The residual stream is float32 in every precision.
"""

import torch
from torch import Tensor, nn

from redraft.kernels import reference
from redraft.models.config import LayerSpec, ModelConfig
from redraft.models.feed_forward import MLP, MoE
from redraft.models.layers import Embedding, Head, Linear, OutputScale, RMSNorm
from redraft.models.ops import PLAIN, Activations, LayerKV, Ops, Rotation
from redraft.models.roles import NO_ROLES, Roles
from redraft.models.rope import layer_rotations, rope_frequencies


def norm_for(config: ModelConfig, width: int) -> RMSNorm:
    return RMSNorm(width, config.norm_eps, config.norm_offset)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, self.eps = spec, config.norm_eps
        self.head_counts = [spec.heads, spec.kv_heads] + [spec.kv_heads] * (not spec.values_from_keys)
        widths = [count * spec.head_dim for count in self.head_counts]
        self.qkv = Linear(config.hidden_size, *widths, bias=spec.qkv_bias)
        self.q_norm = norm_for(config, spec.head_dim) if spec.qk_norm else nn.Identity()
        self.k_norm = norm_for(config, spec.head_dim) if spec.qk_norm else nn.Identity()
        self.out = Linear(widths[0], config.hidden_size)
        self.adapter = config.draft_adapter
        if self.adapter:
            self.adapter_down = Linear(widths[0], self.adapter.rank)
            self.adapter_up = Linear(self.adapter.rank, config.hidden_size)

    def forward(
        self, x: Activations, rotation: Rotation, kv: LayerKV, rows: Activations, ops: Ops, roles: Roles
    ) -> list[Activations]:
        """`roles` are those of `rows`."""
        mixed = ops.attend(self, ops.linear(self.qkv, x), rotation, kv)
        mixed = mixed if rows is None else ops.select(mixed, rows)
        updates = [ops.output_linear(self.out, mixed)]
        if self.adapter and roles.adapted is not None:
            updates.append(ops.adapt(self, mixed, roles.adapted))
        return updates


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        width, activation = config.hidden_size, spec.activation
        self.attention_norm = norm_for(config, width)
        self.attention = SelfAttention(config, spec)
        self.attention_output_norm = norm_for(config, width) if spec.output_norms else None
        self.mlp_norm = norm_for(config, width)
        self.mlp = MoE(width, spec.moe, activation) if spec.moe else MLP(width, spec.mlp_width, activation)
        self.mlp_output_norm = norm_for(config, width) if spec.output_norms else None
        self.output_scale = OutputScale() if spec.output_scale else None

    def forward(
        self,
        x: Activations,
        rotation: Rotation,
        kv: LayerKV,
        rows: Activations = None,
        ops: Ops = PLAIN,
        roles: Roles = NO_ROLES,
    ) -> Activations:
        """The residual stream after this layer, of `rows` alone if they are given."""
        roles = roles if rows is None else roles.select(rows)
        attended = self.attention(ops.norm(self.attention_norm, x), rotation, kv, rows, ops, roles)
        x = x if rows is None else ops.select(x, rows)
        if rows is not None and not len(rows):
            return x
        x = self.feed_forward(_join(x, attended, self.attention_output_norm, ops), ops, roles)
        return x if self.output_scale is None else ops.scale_output(self.output_scale, x, roles.open)

    def feed_forward(self, x: Activations, ops: Ops, roles: Roles) -> Activations:
        return _join(x, self.mlp(ops.norm(self.mlp_norm, x), ops, roles), self.mlp_output_norm, ops)


class MLPBesideExpertsLayer(Layer):
    """Gemma 4's. The shared MLP, the routed experts and their router each have norms of their own."""

    mlp: MoE
    mlp_output_norm: RMSNorm

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__(config, spec)
        self.shared_output_norm, self.router_norm, self.experts_norm, self.experts_output_norm = (
            norm_for(config, config.hidden_size) for _ in range(4)
        )

    def feed_forward(self, x: Activations, ops: Ops, roles: Roles) -> Activations:
        routed, *shared = ops.moe_with_own_norms(self, x)
        both = ops.add_normed(self.shared_output_norm, None, ops.total(*shared))
        both = ops.add_normed(self.experts_output_norm, both, ops.total(routed))
        return ops.add_normed(self.mlp_output_norm, x, both)


def _join(x: Activations, updates: list[Activations], norm: RMSNorm | None, ops: Ops) -> Activations:
    return ops.add(x, *updates) if norm is None else ops.add_normed(norm, x, ops.total(*updates))


class SelfConditioning(nn.Module):
    """DiffusionGemma's input to an open row: its token, and what the previous step predicted there."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = norm_for(config, config.hidden_size)
        self.mlp = MLP(config.hidden_size, config.self_conditioning_width, config.layer_specs[0].activation)

    def forward(self, x: Activations, ops: Ops, roles: Roles) -> Activations:
        if roles.soft_embeddings is not None:  # zeros, as finished text has, add nothing
            x = ops.add(x, *self.mlp(ops.norm(self.norm, ops.stream(roles.soft_embeddings)), ops))
        return x if roles.open is None else ops.normalise_rows(x, roles.open, self.norm.eps)


class Transformer(nn.Module):
    frequencies: Tensor
    scores = True  # False on a shard that leaves the head to another

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(
            config.vocab_size, config.hidden_size, config.mask_id, config.embedding_scale
        )
        self.self_conditioning = SelfConditioning(config) if config.self_conditioning_width else None
        self.layers = nn.ModuleList(
            (MLPBesideExpertsLayer if spec.mlp_beside_experts else Layer)(config, spec)
            for spec in config.layer_specs
        )
        self.norm = norm_for(config, config.hidden_size)
        self.head = Head(config.hidden_size, config.vocab_size)
        if config.tied:
            self.head.weight = self.embedding.weight
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)

    def forward(
        self,
        tokens: Tensor,
        beliefs: Tensor | None,
        positions: Tensor,
        kv: list[LayerKV],
        rows: Tensor | None,
        ops: Ops = PLAIN,
        roles: Roles = NO_ROLES,
    ) -> Tensor:
        """The final hidden states of `rows`, or of all, ready for `logits`. `kv` has one entry per layer."""
        config = self.config
        rotations = layer_rotations(config, self.frequencies, positions, ops)
        x = ops.embed(self.embedding, tokens, beliefs)
        if self.self_conditioning:
            x = self.self_conditioning(x, ops, roles)
        # The other rows matter to the last layer only as keys and values, unless they share in routing.
        kept_last = None if rows is None else ops.from_torch(rows)
        if config.moe and config.moe.routing_block:
            roles, kept_last = roles._replace(routing_blocks=_runs(positions, config.moe.routing_block)), None
        for number, (layer, rotation, own_kv) in enumerate(zip(self.layers, rotations, kv, strict=True), 1):
            x = layer(x, rotation, own_kv, kept_last if number == len(kv) else None, ops, roles)
        hidden = ops.to_torch(ops.norm(self.norm, x))
        return hidden[rows] if rows is not None and kept_last is None else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return reference.soft_cap(self.head(hidden), self.config.logit_cap)


def _runs(positions: Tensor, size: int) -> Tensor:
    """Numbers the aligned runs of `size` positions. A jump, as to another text, starts one too."""
    starts = (positions[1:] % size == 0) | (positions.diff() != 1)
    return torch.cat([positions.new_zeros(1, dtype=torch.int64), starts.cumsum(0)])

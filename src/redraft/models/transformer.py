"""The one transformer, for every family, for inference and for training.

It sees a flat list of positions. Who attends to whom is the caller's business: see `LayerKV`.
How each operation is computed is a back end's: see `Ops`. The residual stream is float32 in every precision.
"""

import math

import torch
from torch import Tensor, nn

from redraft.kernels import reference
from redraft.models.config import ModelConfig, MoEConfig
from redraft.models.layers import Embedding, ExpertLinear, Head, Linear, RMSNorm, Router
from redraft.models.ops import PLAIN, Activations, Attend, LayerKV, Ops, Rotation

__all__ = ["Attend"]


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_counts, self.head_dim = [config.heads, config.kv_heads, config.kv_heads], config.head_dim
        widths = [count * config.head_dim for count in self.head_counts]
        self.qkv = Linear(config.hidden_size, *widths, bias=config.qkv_bias)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = Linear(widths[0], config.hidden_size)

    def forward(
        self, x: Activations, rotation: Rotation, kv: LayerKV, rows: Activations, ops: Ops
    ) -> Activations:
        mixed = ops.attend(self, ops.linear(self.qkv, x), rotation, kv)
        return ops.output_linear(self.out, mixed if rows is None else ops.select(mixed, rows))


class MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, width, width)
        self.down = Linear(width, hidden_size)

    def forward(self, x: Activations, ops: Ops) -> list[Activations]:
        return [ops.output_linear(self.down, ops.gated_linear(self.gate_up, x))]


class MoE(nn.Module):
    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.router = Router(hidden_size, config)
        self.held, self.count = config.held, len(config.held or range(config.experts))
        self.experts_gate_up = ExpertLinear(self.count, hidden_size, config.width, config.width)
        self.experts_down = ExpertLinear(self.count, config.width, hidden_size)
        self.shared = MLP(hidden_size, config.shared_width) if config.shared_width else None

    def forward(self, x: Activations, ops: Ops) -> list[Activations]:
        routed = ops.experts(self, x)
        return [routed] if self.shared is None else [routed, *self.shared(x, ops)]

    def mix(self, x: Tensor) -> Tensor:
        return (self._mix_held if self.held else self._mix)(x, *self.router(x))

    def _mix(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        return reference.mix_experts(x, weights, experts, self.count, self.experts_gate_up, self.experts_down)

    def _mix_held(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        """A shard's part of the sum: each choice that falls on it is mixed as a position of its own."""
        assert self.held
        own = experts - self.held.start
        rows, choices = ((own >= 0) & (own < self.count)).nonzero(as_tuple=True)
        outputs = x.new_zeros(*experts.shape, x.shape[1])
        if len(rows):
            outputs[rows, choices] = self._mix(
                x[rows], weights[rows, choices, None], own[rows, choices, None]
            )
        return outputs.sum(dim=1)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        width, moe = config.hidden_size, config.moe
        self.attention_norm = RMSNorm(width, config.norm_eps)
        self.attention = SelfAttention(config)
        self.mlp_norm = RMSNorm(width, config.norm_eps)
        self.mlp = MoE(width, moe) if moe and index in moe.layers else MLP(width, config.mlp_width)

    def forward(
        self, x: Activations, rotation: Rotation, kv: LayerKV, rows: Activations = None, ops: Ops = PLAIN
    ) -> Activations:
        """The residual stream after this layer, of `rows` alone if they are given."""
        attended = self.attention(ops.norm(self.attention_norm, x), rotation, kv, rows, ops)
        x = ops.add(x if rows is None else ops.select(x, rows), attended)
        if rows is not None and not len(rows):
            return x
        return ops.add(x, *self.mlp(ops.norm(self.mlp_norm, x), ops))


class Transformer(nn.Module):
    frequencies: Tensor
    scores = True  # False on a shard that leaves the head to another

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.hidden_size, config.mask_id)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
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
    ) -> Tensor:
        """The final hidden states of `rows`, or of all, ready for `head`. `kv` has one entry per layer."""
        rotation = tuple(map(ops.from_torch, self.rotation(positions)))
        x = ops.embed(self.embedding, tokens, beliefs)
        for number, (layer, own_kv) in enumerate(zip(self.layers, kv, strict=True), 1):
            # The other rows matter to the last layer only as keys and values.
            x = layer(
                x,
                rotation,
                own_kv,
                ops.from_torch(rows) if rows is not None and number == len(kv) else None,
                ops,
            )
        return ops.to_torch(ops.norm(self.norm, x))

    def rotation(self, positions: Tensor) -> Rotation:
        return rotation_at(positions, self.frequencies)


def rotation_at(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = positions[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rope_frequencies(config: ModelConfig) -> Tensor:
    exponents = torch.arange(0, config.rotary_dim, 2, device="cpu") / config.rotary_dim
    frequencies = 1 / config.rope_theta**exponents
    if stretch := config.rope_stretch:
        turns = frequencies * stretch.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - stretch.low_freq_factor) / (stretch.high_freq_factor - stretch.low_freq_factor)
        frequencies = torch.lerp(frequencies / stretch.factor, frequencies, kept.clamp(0, 1))
    return torch.cat([-frequencies, frequencies])  # the sign that `reference.rotate` wants on the sines

"""The one transformer, for every family, for inference and for training.

It sees a flat list of positions. Who attends to whom is the caller's business: see `Attend`.
The residual stream is float32 in every precision.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from redraft.kernels import reference
from redraft.models.config import ModelConfig, MoEConfig
from redraft.models.layers import Embedding, ExpertLinear, Head, Linear, RMSNorm, Router

# (queries, keys, values), each [positions, heads, head_dim] -> [positions, heads, head_dim]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Rotation = tuple[Tensor, Tensor]


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        widths = [count * config.head_dim for count in self.head_counts]
        self.qkv = Linear(config.hidden_size, *widths, bias=config.qkv_bias)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = Linear(widths[0], config.hidden_size)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.head_counts), -1)).split(self.head_counts, dim=1)
        q = reference.rotate(self.q_norm(q), *rotation)
        k = reference.rotate(self.k_norm(k), *rotation)
        mixed = attend(q, k, v).flatten(1)
        return self.out(mixed if rows is None else mixed[rows])


class MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, width, width)
        self.down = Linear(width, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(reference.swiglu(self.gate_up(x)))


class MoE(nn.Module):
    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.router = Router(hidden_size, config)
        self.held, self.count = config.held, len(config.held or range(config.experts))
        self.experts_gate_up = ExpertLinear(self.count, hidden_size, config.width, config.width)
        self.experts_down = ExpertLinear(self.count, config.width, hidden_size)
        self.shared = MLP(hidden_size, config.shared_width) if config.shared_width else None

    def forward(self, x: Tensor) -> Tensor:
        routed = (self._mix_held if self.held else self._mix)(x, *self.router(x))
        return routed if self.shared is None else routed + self.shared(x)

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

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        attended = self.attention(self.attention_norm(x), rotation, attend, rows)
        x = (x if rows is None else x[rows]) + attended
        return x + self.mlp(self.mlp_norm(x)) if len(x) else x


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
        self, tokens: Tensor, beliefs: Tensor | None, positions: Tensor, attends: list[Attend], rows: Tensor
    ) -> Tensor:
        """The final hidden states of `rows`, ready for `head`. `attends` has one entry per layer."""
        rotation = self.rotation(positions)
        x = self.embedding(tokens, beliefs)
        for number, (layer, attend) in enumerate(zip(self.layers, attends, strict=True), 1):
            # The other rows matter to the last layer only as keys and values.
            x = layer(x, rotation, attend, rows if number == len(attends) else None)
        return self.norm(x)

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self.frequencies
        return angles.cos(), angles.sin()


def rope_frequencies(config: ModelConfig) -> Tensor:
    exponents = torch.arange(0, config.rotary_dim, 2, device="cpu") / config.rotary_dim
    frequencies = 1 / config.rope_theta**exponents
    if stretch := config.rope_stretch:
        turns = frequencies * stretch.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - stretch.low_freq_factor) / (stretch.high_freq_factor - stretch.low_freq_factor)
        frequencies = torch.lerp(frequencies / stretch.factor, frequencies, kept.clamp(0, 1))
    return torch.cat([-frequencies, frequencies])  # the sign that `reference.rotate` wants on the sines

"""The one transformer, for every family, for inference and for training.

It sees a flat list of positions. Who attends to whom is the caller's business: see `LayerKV`.
How each operation is computed is a back end's: see `Ops`. The residual stream is float32 in every precision.
"""

from torch import Tensor, nn

from redraft.kernels import reference
from redraft.models.config import Activation, LayerSpec, ModelConfig, MoEConfig
from redraft.models.layers import Embedding, ExpertLinear, Head, Linear, RMSNorm, Router
from redraft.models.ops import PLAIN, Activations, LayerKV, Ops, Rotation
from redraft.models.rope import layer_rotations, rope_frequencies


def norm_for(config: ModelConfig, width: int) -> RMSNorm:
    return RMSNorm(width, config.norm_eps, config.norm_offset)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, self.head_counts = spec, [spec.heads, spec.kv_heads, spec.kv_heads]
        widths = [count * spec.head_dim for count in self.head_counts]
        self.qkv = Linear(config.hidden_size, *widths, bias=spec.qkv_bias)
        self.q_norm = norm_for(config, spec.head_dim) if spec.qk_norm else nn.Identity()
        self.k_norm = norm_for(config, spec.head_dim) if spec.qk_norm else nn.Identity()
        self.out = Linear(widths[0], config.hidden_size)

    def forward(
        self, x: Activations, rotation: Rotation, kv: LayerKV, rows: Activations, ops: Ops
    ) -> Activations:
        mixed = ops.attend(self, ops.linear(self.qkv, x), rotation, kv)
        return ops.output_linear(self.out, mixed if rows is None else ops.select(mixed, rows))


class MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.gate_up = Linear(hidden_size, width, width)
        self.down = Linear(width, hidden_size)

    def forward(self, x: Activations, ops: Ops) -> list[Activations]:
        return [ops.output_linear(self.down, ops.gated_linear(self.gate_up, x, self.activation))]


class MoE(nn.Module):
    def __init__(self, hidden_size: int, config: MoEConfig, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.router = Router(hidden_size, config)
        self.held, self.count = config.held, len(config.held or range(config.experts))
        self.experts_gate_up = ExpertLinear(self.count, hidden_size, config.width, config.width)
        self.experts_down = ExpertLinear(self.count, config.width, hidden_size)
        self.shared = MLP(hidden_size, config.shared_width, activation) if config.shared_width else None

    def forward(self, x: Activations, ops: Ops) -> list[Activations]:
        routed = ops.experts(self, x)
        return [routed] if self.shared is None else [routed, *self.shared(x, ops)]

    def mix(self, x: Tensor) -> Tensor:
        return (self._mix_held if self.held else self._mix)(x, *self.router(x))

    def _mix(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        return reference.mix_experts(
            x, weights, experts, self.count, self.experts_gate_up, self.experts_down, self.activation
        )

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
    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        width, activation = config.hidden_size, spec.activation
        self.attention_norm = norm_for(config, width)
        self.attention = SelfAttention(config, spec)
        self.attention_output_norm = norm_for(config, width) if spec.output_norms else None
        self.mlp_norm = norm_for(config, width)
        self.mlp = MoE(width, spec.moe, activation) if spec.moe else MLP(width, spec.mlp_width, activation)
        self.mlp_output_norm = norm_for(config, width) if spec.output_norms else None

    def forward(
        self, x: Activations, rotation: Rotation, kv: LayerKV, rows: Activations = None, ops: Ops = PLAIN
    ) -> Activations:
        """The residual stream after this layer, of `rows` alone if they are given."""
        attended = self.attention(ops.norm(self.attention_norm, x), rotation, kv, rows, ops)
        x = x if rows is None else ops.select(x, rows)
        if rows is not None and not len(rows):
            return x
        norm = self.attention_output_norm
        x = ops.add(x, attended) if norm is None else ops.add_normed(norm, x, attended)
        updates, norm = self.mlp(ops.norm(self.mlp_norm, x), ops), self.mlp_output_norm
        return ops.add(x, *updates) if norm is None else ops.add_normed(norm, x, *updates)


class Transformer(nn.Module):
    frequencies: Tensor
    scores = True  # False on a shard that leaves the head to another

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(
            config.vocab_size, config.hidden_size, config.mask_id, config.embedding_scale
        )
        self.layers = nn.ModuleList(Layer(config, spec) for spec in config.layer_specs)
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
    ) -> Tensor:
        """The final hidden states of `rows`, or of all, ready for `head`. `kv` has one entry per layer."""
        rotations = layer_rotations(self.config, self.frequencies, positions, ops)
        x = ops.embed(self.embedding, tokens, beliefs)
        for number, (layer, rotation, own_kv) in enumerate(zip(self.layers, rotations, kv, strict=True), 1):
            # The other rows matter to the last layer only as keys and values.
            kept = ops.from_torch(rows) if rows is not None and number == len(kv) else None
            x = layer(x, rotation, own_kv, kept, ops)
        return ops.to_torch(ops.norm(self.norm, x))

"""What the one transformer needs to know, whichever family a checkpoint comes from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from redraft.decoding.grid import BlockGrid

Attention = Literal["full", "block_causal"]
Grid = Literal["absolute", "prompt_end"]
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class MoEConfig:
    layers: frozenset[int]
    experts: int
    top_k: int
    width: int
    shared_width: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # The rest applies to sigmoid scoring only.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    held: range | None = field(default=None, repr=False)  # the experts of this shard, if the model is split


@dataclass(frozen=True)
class RopeStretch:
    """Llama 3's context extension: slow frequencies are divided by `factor`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class LinearStretch:
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float


@dataclass(frozen=True)
class Rope:
    theta: float
    dim: int  # how many of a head's leading dimensions turn
    stretch: RopeStretch | LinearStretch | None = None


@dataclass(frozen=True)
class LayerSpec:
    """One layer. A model's layers may differ in any of this."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    mlp_width: int
    moe: MoEConfig | None = None  # experts, in place of the dense MLP
    # A query sees no key further back than `window - 1` positions before its block's first.
    window: int | None = None
    query_scale: float = 1.0  # on top of the usual 1 / sqrt(head_dim)
    qk_norm: bool = False
    qkv_bias: bool = False
    output_norms: bool = False  # on the attention's and the MLP's outputs, before they join the residual
    activation: Activation = "silu"


@dataclass(frozen=True)
class ModelConfig:
    """The sizes here describe a Llama's layer. Whatever builds or runs a layer reads `layer_specs`."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context: int
    norm_eps: float
    rope_theta: float
    rotary_dim: int
    rope_stretch: RopeStretch | LinearStretch | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    tied: bool = False
    moe: MoEConfig | None = None
    custom_layers: tuple[LayerSpec, ...] = ()  # see `with_layers`
    norm_offset: float = 0.0  # a norm's gain is this plus its weight
    embedding_scale: float = 1.0

    attention: Attention = "full"
    block_size: int = 32
    grid: Grid = "absolute"
    shift: bool = False  # position i is predicted by output row i - 1
    mask_id: int | None = None  # autoregressive models have none

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return self.custom_layers or tuple(map(self._standard_layer, range(self.layers)))

    def _standard_layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            self.heads,
            self.kv_heads,
            self.head_dim,
            Rope(self.rope_theta, self.rotary_dim, self.rope_stretch),
            self.mlp_width,
            self.moe if self.moe and index in self.moe.layers else None,
            qk_norm=self.qk_norm,
            qkv_bias=self.qkv_bias,
        )

    def with_layers(self, change: Callable[[int, LayerSpec], LayerSpec]) -> "ModelConfig":
        """With `change(index, spec)` for each layer's spec. The sizes above then no longer reach them."""
        return replace(self, custom_layers=tuple(change(*each) for each in enumerate(self.layer_specs)))

    @cached_property
    def rope_layers(self) -> dict[Rope, list[int]]:
        """Each distinct RoPE, and the layers that use it."""
        layers: dict[Rope, list[int]] = {}
        for index, spec in enumerate(self.layer_specs):
            layers.setdefault(spec.rope, []).append(index)
        return layers

    @cached_property
    def has_windows(self) -> bool:
        return any(spec.window for spec in self.layer_specs)

    @property
    def kv_width(self) -> int:
        """The size of one position's keys, or values, in all layers together."""
        return sum(spec.kv_heads * spec.head_dim for spec in self.layer_specs)

    def block_grid(self, prompt_length: int, block_size: int | None = None) -> BlockGrid:
        absolute = self.attention == "block_causal" and self.grid == "absolute"
        return BlockGrid(block_size or self.block_size, 0 if absolute else prompt_length)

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
    normalise: bool = False  # softmax weights are divided by their sum over the chosen experts
    logit_scale: float = 1.0
    expert_scales: bool = False  # each expert's weight has a learnt factor
    # The rest applies to sigmoid scoring only.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    # Each aligned run of `routing_block` positions chooses among its own best `capacity` experts.
    routing_block: int | None = None
    capacity: int | None = None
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
class Yarn:
    """YaRN: pairs that turn less than `beta_slow` times in the original context are slowed by `factor`."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0  # pairs that turn more often than this are left alone
    beta_slow: float = 1.0
    attention_factor: float = 1.0  # on cosines and sines
    truncate: bool = True
    llama_4_scaling_beta: float = 0.0  # how fast queries grow with their position


@dataclass(frozen=True)
class Proportional:
    """Gemma 4's: pairs and frequencies are those of the whole head, but only the first pairs turn."""

    partial_rotary_factor: float


Stretch = RopeStretch | LinearStretch | Yarn | Proportional


@dataclass(frozen=True)
class DraftAdapter:
    """A LoRA on each attention's output, which acts on drafts alone and so is never merged."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Rope:
    theta: float
    dim: int  # how many of a head's leading dimensions turn
    stretch: Stretch | None = None


@dataclass(frozen=True)
class LayerSpec:
    """One layer. A model's layers may differ in any of this."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    mlp_width: int
    moe: MoEConfig | None = None  # experts, in place of the dense MLP
    mlp_beside_experts: bool = False  # both instead, each between norms of its own
    # A query sees no key further back than `window - 1` positions before its block's first.
    window: int | None = None
    query_scale: float = 1.0  # on top of the usual 1 / sqrt(head_dim)
    qk_norm: bool = False
    value_norm: bool = False  # which has no gain
    values_from_keys: bool = False  # one projection gives both, before their norms
    qkv_bias: bool = False
    output_norms: bool = False  # on the attention's and the MLP's outputs, before they join the residual
    output_scale: bool = False  # a learnt factor on the layer's output: one for open rows, one for the rest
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
    rope_stretch: Stretch | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    tied: bool = False
    moe: MoEConfig | None = None
    custom_layers: tuple[LayerSpec, ...] = ()  # see `with_layers`
    norm_offset: float = 0.0  # a norm's gain is this plus its weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits are squashed to within this by tanh
    self_conditioning_width: int = 0  # of the MLP that shows an open row the previous step's prediction
    draft_adapter: DraftAdapter | None = None

    attention: Attention = "full"
    block_size: int = 32
    grid: Grid = "absolute"
    shift: bool = False  # position i is predicted by output row i - 1
    mask_id: int | None = None
    uniform_noise: bool = False  # noise is random tokens, and there is no mask
    causal_context: bool = False  # only the block being filled attends as a block. Finished text is causal
    seeded: bool = False  # a block's first token is predicted by the finished text, before the others
    edit_tokens: tuple[int, ...] = ()  # LLaDA2.2's, which delete a position and split one

    @property
    def autoregressive(self) -> bool:
        return self.mask_id is None and not self.uniform_noise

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

"""What the one transformer needs to know, whichever family a checkpoint comes from."""

from dataclasses import dataclass, field
from typing import Literal

from redraft.decoding.grid import BlockGrid

Attention = Literal["full", "block_causal"]
Grid = Literal["absolute", "prompt_end"]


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
class ModelConfig:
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
    rope_stretch: RopeStretch | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    tied: bool = False
    moe: MoEConfig | None = None

    attention: Attention = "full"
    block_size: int = 32
    grid: Grid = "absolute"
    shift: bool = False  # position i is predicted by output row i - 1
    mask_id: int | None = None  # autoregressive models have none

    def block_grid(self, prompt_length: int, block_size: int | None = None) -> BlockGrid:
        absolute = self.attention == "block_causal" and self.grid == "absolute"
        return BlockGrid(block_size or self.block_size, 0 if absolute else prompt_length)

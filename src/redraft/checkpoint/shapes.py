"""Named model shapes with random weights, for timing the engine without a download."""

from dataclasses import replace
from typing import Any

import torch

from redraft.checkpoint.checkpoint import ASSETS, Checkpoint, with_traits
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.weights import RandomWeights
from redraft.models.config import ModelConfig, MoEConfig
from redraft.models.families import FAMILIES
from redraft.utils.settings import require_known

SHAPE_PREFIX = "random:"

LLADA_8B = ModelConfig(
    vocab_size=126_464, hidden_size=4096, layers=32, heads=32, kv_heads=32, head_dim=128, mlp_width=12_288,
    context=4096, norm_eps=1e-5, rope_theta=500_000, rotary_dim=128,
)  # fmt: skip
DREAM_7B = ModelConfig(
    vocab_size=152_064, hidden_size=3584, layers=28, heads=28, kv_heads=4, head_dim=128, mlp_width=18_944,
    context=131_072, norm_eps=1e-6, rope_theta=1_000_000, rotary_dim=128, qkv_bias=True, shift=True,
)  # fmt: skip
LLADA2_MINI = ModelConfig(
    vocab_size=157_184, hidden_size=2048, layers=20, heads=16, kv_heads=4, head_dim=128, mlp_width=5120,
    context=16_384, norm_eps=1e-6, rope_theta=600_000, rotary_dim=64, qk_norm=True, attention="block_causal",
    moe=MoEConfig(
        frozenset(range(1, 20)), experts=256, top_k=8, width=512, shared_width=512, scoring="sigmoid",
        groups=8, top_groups=4, scale=2.5,
    ),
)  # fmt: skip
SHAPES = {
    "llada-8b": ("llada", LLADA_8B),
    "dream-7b": ("Dream", DREAM_7B),
    "llada2-mini": ("llada2_moe", LLADA2_MINI),
    # Cut down for a CPU.
    "llada-small": (
        "llada",
        replace(
            LLADA_8B, vocab_size=32_768, hidden_size=2048, layers=8, heads=16, kv_heads=16, mlp_width=6144
        ),
    ),
    "llada2-mini-3": ("llada2_moe", replace(LLADA2_MINI, layers=3)),
}


def open_shape(name: str, **traits: Any) -> tuple[Checkpoint, RandomWeights]:
    """Stored as bfloat16, like the published models. The embedded model lends its tokenizer."""
    require_known(name, [SHAPE_PREFIX + shape for shape in SHAPES], "shape")
    model_type, config = SHAPES[name.removeprefix(SHAPE_PREFIX)]
    family, folder = FAMILIES[model_type], ASSETS / "tiny"
    tokenizer = Tokenizer.load(folder)
    config = with_traits(config, traits | {"mask_id": tokenizer.mask_id})
    checkpoint = Checkpoint(name, folder, family, config, tokenizer, stop_ids=(0,), record={})
    return checkpoint, RandomWeights(published_shapes(config, family.names), torch.bfloat16)

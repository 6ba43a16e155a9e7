"""Named model shapes with random weights, for timing the engine without a download."""

from dataclasses import replace
from typing import Any

import torch

from redraft.checkpoint.checkpoint import ASSETS, Checkpoint, with_traits
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.weights import RandomWeights
from redraft.models.config import ModelConfig, MoEConfig, Yarn
from redraft.models.families import FAMILIES, Json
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
NEMOTRON_8B = ModelConfig(
    vocab_size=131_072, hidden_size=4096, layers=34, heads=32, kv_heads=8, head_dim=128, mlp_width=14_336,
    context=262_144, norm_eps=1e-5, rope_theta=1_000_000, rotary_dim=128,
    rope_stretch=Yarn(16, 16_384, llama_4_scaling_beta=0.1),
)  # fmt: skip
ILLADA_8B = replace(
    LLADA_8B, vocab_size=155_136, kv_heads=8, mlp_width=14_336, context=8192, rope_theta=10_000, tied=True
)
SDAR_30B = ModelConfig(
    vocab_size=151_936, hidden_size=2048, layers=48, heads=32, kv_heads=4, head_dim=128, mlp_width=6144,
    context=32_768, norm_eps=1e-6, rope_theta=1_000_000, rotary_dim=128,
    moe=MoEConfig(frozenset(range(48)), experts=128, top_k=8, width=768, normalise=True),
)  # fmt: skip
# Its layers differ, so it is given as its family reads it.
DIFFUSION_GEMMA_26B: Json = {
    "vocab_size": 262_144, "hidden_size": 2816, "num_hidden_layers": 30, "num_attention_heads": 16,
    "num_key_value_heads": 8, "num_global_key_value_heads": 2, "intermediate_size": 2112, "num_experts": 128,
    "top_k_experts": 8, "moe_intermediate_size": 704, "sliding_window": 1024, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262_144,
}  # fmt: skip
DIFFUSION_GEMMA_SMALL = DIFFUSION_GEMMA_26B | {
    "hidden_size": 1408, "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4,
    "num_global_key_value_heads": 1, "intermediate_size": 1056, "moe_intermediate_size": 352,
}  # fmt: skip


def _of_family(model_type: str, shape: ModelConfig) -> tuple[str, ModelConfig]:
    return model_type, replace(shape, **FAMILIES[model_type].traits)


def _diffusion_gemma(text_config: Json) -> tuple[str, ModelConfig]:
    return "diffusion_gemma", FAMILIES["diffusion_gemma"].configure({"text_config": text_config})


SHAPES = {
    "llada-8b": ("llada", LLADA_8B),
    "dream-7b": ("Dream", DREAM_7B),
    "llada2-mini": ("llada2_moe", LLADA2_MINI),
    "diffusiongemma-26b": _diffusion_gemma(DIFFUSION_GEMMA_26B),
    "nemotron-8b": _of_family("nemotron_labs_diffusion", NEMOTRON_8B),
    "fast-dllm-v2-7b": _of_family("Fast_dLLM_Qwen", replace(DREAM_7B, context=32_768)),
    "illada-8b": ("illada", ILLADA_8B),
    "sdar-30b-a3b": _of_family("sdar_moe", SDAR_30B),
    # Cut down for a CPU.
    "llada-small": (
        "llada",
        replace(
            LLADA_8B, vocab_size=32_768, hidden_size=2048, layers=8, heads=16, kv_heads=16, mlp_width=6144
        ),
    ),
    "llada2-mini-3": ("llada2_moe", replace(LLADA2_MINI, layers=3)),
    "diffusiongemma-small": _diffusion_gemma(DIFFUSION_GEMMA_SMALL),
}


def open_shape(name: str, **traits: Any) -> tuple[Checkpoint, RandomWeights]:
    """Stored as bfloat16, like the published models. The embedded model lends its tokenizer."""
    require_known(name, [SHAPE_PREFIX + shape for shape in SHAPES], "shape")
    model_type, config = SHAPES[name.removeprefix(SHAPE_PREFIX)]
    family, folder = FAMILIES[model_type], ASSETS / "tiny"
    tokenizer = Tokenizer.load(folder)
    config = with_traits(config, traits | {"mask_id": None if config.uniform_noise else tokenizer.mask_id})
    checkpoint = Checkpoint(name, folder, family, config, tokenizer, (0,), {}, family.decoder(config, {}))
    return checkpoint, RandomWeights(published_shapes(config, family.names), torch.bfloat16)

"""LLaDA2.0 and 2.2. LLaDA2.1 and DMax have 2.0's config, but were trained for other decoders."""

import re
from dataclasses import replace
from pathlib import Path

from redraft.errors import require
from redraft.models.config import ModelConfig, MoEConfig
from redraft.models.families.family import Family, off
from redraft.models.families.standard import STANDARD_NAMES, Json, Names, layer_names, standard_shape

DECODERS_IN_CODE = {rb"\bgenerate_spd\b": "spd:threshold=0.5", rb"\bediting_threshold\b": "edit"}
EDIT_TOKENS = {"delete_token_id": 156_930, "split_token_id": 156_931}
NAMES: Names = {
    **STANDARD_NAMES,
    "embedding": ("model.word_embeddings",),
    **layer_names(
        "model.layers",
        {
            "attention.qkv": "attention.query_key_value",
            "attention.q_norm": "attention.query_layernorm",
            "attention.k_norm": "attention.key_layernorm",
            "attention.out": "attention.dense",
        },
    ),
}


def _shape(raw: Json) -> ModelConfig:
    moe = MoEConfig(
        layers=frozenset(range(raw["first_k_dense_replace"], raw["num_hidden_layers"])),
        experts=raw["num_experts"],
        top_k=raw["num_experts_per_tok"],
        width=raw["moe_intermediate_size"],
        shared_width=raw["moe_intermediate_size"] * (raw.get("num_shared_experts") or 0),
        scoring="sigmoid",
        groups=raw["n_group"],
        top_groups=raw["topk_group"],
        scale=raw["routed_scaling_factor"],
    )
    config = replace(standard_shape(raw), moe=moe, qk_norm=raw.get("use_qk_norm", True))
    return _routed_by_block(config, moe, raw) if raw.get("expert_capacity") else config


def _routed_by_block(config: ModelConfig, moe: MoEConfig, raw: Json) -> ModelConfig:
    """LLaDA2.2, in which a block's capacity takes the place of groups."""
    capacity = raw["expert_capacity"]
    require(moe.top_k <= capacity <= moe.experts, f"expert_capacity must be {moe.top_k} to {moe.experts}")
    moe = replace(moe, groups=1, top_groups=1, routing_block=raw["block_size"], capacity=capacity)
    tokens = tuple(raw.get(key, usual) for key, usual in EDIT_TOKENS.items())
    return replace(config, moe=moe, edit_tokens=tokens if max(tokens) < config.vocab_size else ())


def _decoder_in_code(folder: Path) -> Json:
    """Authors ship the decoder that a model was trained for in its modelling code, which is only searched."""
    for marker, decoder in DECODERS_IN_CODE.items():
        if any(re.search(marker, path.read_bytes()) for path in folder.glob("modeling_*.py")):
            return {"decoder": decoder}
    return {}


FAMILY = Family(
    model_types=("llada2_moe", "llada2_moe_veomni", "llada21_moe"),
    shape=_shape,
    names=NAMES,
    traits={"attention": "block_causal"},
    switches={"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "norm_topk_prob": True}
    | off("use_bias use_qkv_bias norm_head"),
    end_of_turn="<|role_end|>",
    end_of_text="<|endoftext|>",  # its config names this only as padding
    threshold=0.95,
    decoder=lambda config, generation: "reshape" if config.edit_tokens else None,
    # SPD ruins a model that OPUT has not trained, so without such evidence the decoder is the safe one.
    published={
        r"Zigeng/DMax-(Math-)?16B": {"decoder": "spd:threshold=0.5"},
        r"Zigeng/DMax-Coder-16B": {"decoder": "spd:threshold=0.65"},
        r"inclusionAI/LLaDA2\.1-.+": {"decoder": "edit"},
    },
    evidence=_decoder_in_code,
    evidence_files=("modeling_llada2*.py",),
)

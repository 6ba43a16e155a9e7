"""LLaDA-MoE."""

from dataclasses import replace

from redraft.models.config import ModelConfig, MoEConfig
from redraft.models.families.family import Family, off
from redraft.models.families.standard import Json, standard_shape


def _shape(raw: Json) -> ModelConfig:
    moe = MoEConfig(
        layers=frozenset(index for index, sparse in enumerate(raw["moe_layer_freq"]) if sparse),
        experts=raw["num_experts"],
        top_k=raw["num_experts_per_tok"],
        width=raw["expert_intermediate_size"],
    )
    dense = standard_shape(raw | {"intermediate_size": raw["dense_intermediate_size"]})
    return replace(dense, moe=moe, qk_norm=raw["qk_layernorm"])


FAMILY = Family(
    model_types=("lladamoe",),
    claims=lambda raw: raw.get("model_type") == "llada" and "num_experts" in raw,
    shape=_shape,
    switches={"moe_router_score_function": "softmax"}
    | off("moe_router_enable_expert_bias shared_expert_intermediate_size clip_qkv"),
    end_of_turn="<|role_end|>",
)

"""SDAR's mixtures of experts: a block-causal Qwen3-MoE."""

from dataclasses import replace

from redraft.models.config import ModelConfig, MoEConfig
from redraft.models.families import sdar
from redraft.models.families.standard import Json, standard_shape


def _shape(raw: Json) -> ModelConfig:
    every, dense = raw.get("decoder_sparse_step", 1), raw.get("mlp_only_layers") or []
    moe = MoEConfig(
        layers=frozenset(range(every - 1, raw["num_hidden_layers"], every)) - set(dense),
        experts=raw.get("num_local_experts") or raw["num_experts"],  # the first is transformers 5's name
        top_k=raw["num_experts_per_tok"],
        width=raw["moe_intermediate_size"],
        normalise=raw.get("norm_topk_prob", False),
    )
    return replace(standard_shape(raw), moe=moe)


FAMILY = replace(
    sdar.FAMILY,
    model_types=("sdar_moe",),
    shape=_shape,
    published=sdar.FAMILY.published | {r"JetLM/SDAR-30B-A3B-(Chat|Sci)": {"block_size": 4}},
)

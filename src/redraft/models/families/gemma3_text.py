"""Gemma 3's text models. Most layers have a sliding window, and a RoPE of their own."""

from dataclasses import replace

from redraft.errors import require
from redraft.models.config import LayerSpec, ModelConfig, Rope
from redraft.models.families.family import CAUSAL, Family, off
from redraft.models.families.standard import (
    STANDARD_NAMES,
    Json,
    Names,
    layer_names,
    read_rope,
    sliding_layers,
    standard_shape,
)

# A config may leave out whatever equals transformers' default.
DEFAULTS = {
    "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0,
}  # fmt: skip
NAMES: Names = {
    **STANDARD_NAMES,
    **layer_names(
        "model.layers",
        {
            "attention_output_norm": "post_attention_layernorm",  # which in a Llama comes before the MLP
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        },
    ),
}


def _shape(raw: Json) -> ModelConfig:
    raw = DEFAULTS | raw
    config = standard_shape(raw | {"rope_parameters": None, "rope_scaling": None})
    sliding_rope, full_rope = _ropes(raw)
    every = raw["sliding_window_pattern"]
    slides = sliding_layers(raw, default=[(index + 1) % every != 0 for index in range(config.layers)])
    require(raw["query_pre_attn_scalar"] > 0, "query_pre_attn_scalar must be positive")

    def layer(index: int, spec: LayerSpec) -> LayerSpec:
        return replace(
            spec,
            window=raw["sliding_window"] if slides[index] else None,
            rope=sliding_rope if slides[index] else full_rope,
            query_scale=(spec.head_dim / raw["query_pre_attn_scalar"]) ** 0.5,
            qk_norm=True,
            output_norms=True,
            activation="gelu_tanh",
        )

    return replace(config.with_layers(layer), norm_offset=1.0, embedding_scale=config.hidden_size**0.5)


def _ropes(raw: Json) -> tuple[Rope, Rope]:
    """Newer configs have parameters for each type of layer. In older ones, only full layers are stretched."""
    by_type = raw.get("rope_parameters") or {}
    sliding = {"rope_theta": raw["rope_local_base_freq"]} | (by_type.get("sliding_attention") or {})
    full = (by_type.get("full_attention") or {}) | (raw.get("rope_scaling") or {})
    return read_rope(raw, sliding, raw["head_dim"]), read_rope(raw, full, raw["head_dim"])


FAMILY = Family(
    model_types=("gemma3_text",),
    shape=_shape,
    names=NAMES,
    traits=CAUSAL,
    switches={"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}
    | off("attn_logit_softcapping final_logit_softcapping use_bidirectional_attention"),
    autoregressive=True,
    end_of_turn="<end_of_turn>",
)

"""LLaDA, whose config keys and tensor names are OLMo's."""

from redraft.models.config import ModelConfig
from redraft.models.families.family import Family, off
from redraft.models.families.standard import Json, Names, layer_names, standard_shape

NAMES: Names = {
    "embedding": ("model.transformer.wte",),
    "norm": ("model.transformer.ln_f",),
    "head": ("model.transformer.ff_out",),
    **layer_names(
        "model.transformer.blocks",
        {
            "attention_norm": "attn_norm",
            "attention.qkv": "q_proj k_proj v_proj",
            "attention.out": "attn_out",
            "mlp_norm": "ff_norm",
            "mlp.gate_up": "ff_proj up_proj",
            "mlp.down": "ff_out",
        },
    ),
}


def _shape(raw: Json) -> ModelConfig:
    standard = {
        "vocab_size": raw.get("embedding_size") or raw["vocab_size"],
        "hidden_size": raw["d_model"],
        "num_hidden_layers": raw["n_layers"],
        "num_attention_heads": raw["n_heads"],
        "num_key_value_heads": raw.get("n_kv_heads"),
        "intermediate_size": raw["mlp_hidden_size"],
        "max_position_embeddings": raw["max_sequence_length"],
        "tie_word_embeddings": raw["weight_tying"],
    }
    return standard_shape(raw | standard)


FAMILY = Family(
    model_types=("llada",),
    shape=_shape,
    names=NAMES,
    switches={"block_type": "llama", "layer_norm_type": "rms", "activation_type": "silu"}
    | {"block_group_size": 1, "rope": True}
    | off("alibi attention_layer_norm input_emb_norm scale_logits include_bias include_qkv_bias")
    | off("clip_qkv multi_query_attention"),
    end_of_turn="<|eot_id|>",
)

"""The published checkpoint families, as tables of config keys and tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from redraft.errors import RedraftError, require
from redraft.models.config import ModelConfig, MoEConfig, RopeStretch
from redraft.utils.settings import check_range, check_types

Json = dict[str, Any]
# Our module -> the published modules whose rows it stacks. "{}" is the layer, then the expert.
Names = Mapping[str, tuple[str, ...]]


def _layer_names(prefix: str, names: dict[str, str]) -> Names:
    return {
        f"layers.{{}}.{ours}": tuple(f"{prefix}.{{}}.{name}" for name in theirs.split())
        for ours, theirs in names.items()
    }


STANDARD_NAMES: Names = {
    "embedding": ("model.embed_tokens",),
    "norm": ("model.norm",),
    "head": ("lm_head",),
    **_layer_names(
        "model.layers",
        {
            "attention_norm": "input_layernorm",
            "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention.q_norm": "self_attn.q_norm",
            "attention.k_norm": "self_attn.k_norm",
            "attention.out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "mlp.gate_up": "mlp.gate_proj mlp.up_proj",
            "mlp.down": "mlp.down_proj",
            "mlp.router": "mlp.gate",
            "mlp.shared.gate_up": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
            "mlp.shared.down": "mlp.shared_experts.down_proj",
            "mlp.experts_gate_up": "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
            "mlp.experts_down": "mlp.experts.{}.down_proj",
        },
    ),
}
# Layouts that hold all of a layer's experts in one tensor: dFactory's, then dInfer's.
MERGED_EXPERT_NAMES: list[Names] = [
    _layer_names("model.layers", {"mlp.experts_gate_up": gate_up, "mlp.experts_down": down})
    for gate_up, down in [
        ("mlp.experts.gate_proj mlp.experts.up_proj", "mlp.experts.down_proj"),
        ("mlp.w1", "mlp.w2"),
    ]
]
LLADA_NAMES: Names = {
    "embedding": ("model.transformer.wte",),
    "norm": ("model.transformer.ln_f",),
    "head": ("model.transformer.ff_out",),
    **_layer_names(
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
LLADA2_NAMES: Names = {
    **STANDARD_NAMES,
    "embedding": ("model.word_embeddings",),
    **_layer_names(
        "model.layers",
        {
            "attention.qkv": "attention.query_key_value",
            "attention.q_norm": "attention.query_layernorm",
            "attention.k_norm": "attention.key_layernorm",
            "attention.out": "attention.dense",
        },
    ),
}


def _standard_shape(raw: Json) -> ModelConfig:
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    rope = {"rope_type": rope} if isinstance(rope, str) else rope
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type in ("default", "llama3"), f"RoPE scaling {rope_type!r} is not supported")
    stretch = {key.name: rope[key.name] for key in fields(RopeStretch)} if rope_type == "llama3" else None
    settings = raw | rope
    heads = raw["num_attention_heads"]
    head_dim = raw.get("head_dim") or raw["hidden_size"] // heads
    return ModelConfig(
        vocab_size=raw["vocab_size"],
        hidden_size=raw["hidden_size"],
        layers=raw["num_hidden_layers"],
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        mlp_width=raw["intermediate_size"],
        context=raw["max_position_embeddings"],
        norm_eps=raw["rms_norm_eps"],
        rope_theta=settings.get("rope_theta", 10_000),
        rotary_dim=int(head_dim * settings.get("partial_rotary_factor", 1)),
        rope_stretch=RopeStretch(**stretch) if stretch else None,
        tied=raw.get("tie_word_embeddings", False),
    )


def _llada_shape(raw: Json) -> ModelConfig:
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
    return _standard_shape(raw | standard)


def _llada_moe_shape(raw: Json) -> ModelConfig:
    moe = MoEConfig(
        layers=frozenset(index for index, sparse in enumerate(raw["moe_layer_freq"]) if sparse),
        experts=raw["num_experts"],
        top_k=raw["num_experts_per_tok"],
        width=raw["expert_intermediate_size"],
    )
    dense = _standard_shape(raw | {"intermediate_size": raw["dense_intermediate_size"]})
    return replace(dense, moe=moe, qk_norm=raw["qk_layernorm"])


def _llada2_shape(raw: Json) -> ModelConfig:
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
    return replace(_standard_shape(raw), moe=moe, qk_norm=raw.get("use_qk_norm", True))


@dataclass(frozen=True)
class Family:
    end_of_turn: str
    traits: Json = field(default_factory=dict)  # ModelConfig fields that no config key states
    switches: Json = field(default_factory=dict)  # config keys, with the one value we implement
    shape: Callable[[Json], ModelConfig] = _standard_shape
    names: Names = field(default_factory=lambda: STANDARD_NAMES)
    template_options: Json = field(default_factory=dict)
    threshold: float = 0.9  # the authors' setting for threshold decoding
    autoregressive: bool = False
    # Members of a family can differ in ways that their configs do not show. See evidence.py.
    unstated: dict[str, str] = field(default_factory=dict)  # trait -> its choices, for asking the user
    published: dict[str, Json] = field(default_factory=dict)  # pattern of hub ids -> traits and decoder
    decoders_in_code: dict[bytes, str] = field(default_factory=dict)  # pattern in modelling code -> decoder
    trained_by_dllm: bool = False

    @property
    def safe_decoder(self) -> str:
        """For a model that has not been trained to revise."""
        return f"threshold:threshold={self.threshold}"

    def configure(self, raw: Json) -> ModelConfig:
        for key, supported in ({"hidden_act": "silu", "attention_bias": False} | self.switches).items():
            value = raw.get(key)
            require(
                value is None or value == supported,
                f"config.json sets {key}={value!r}, but only {supported!r} is supported",
            )
        traits = dict(self.traits)
        if raw.get("block_size"):
            traits["block_size"] = raw["block_size"]
        try:
            config = replace(self.shape(raw), **traits)
            check_types(config)
            check_range(config, "vocab_size hidden_size layers heads kv_heads head_dim context", 1)
            if config.moe:
                check_types(config.moe)
        except KeyError as key:
            raise RedraftError(f"config.json lacks {key}; restore the published file") from None
        except (TypeError, ZeroDivisionError, RedraftError) as error:
            raise RedraftError(f"config.json cannot be used: {error}") from None
        return config


def _off(keys: str) -> Json:
    return dict.fromkeys(keys.split(), False)


def _autoregressive(end_of_turn: str, **traits: bool) -> Family:
    causal = {"attention": "block_causal", "block_size": 1, "shift": True}
    switches = _off("mlp_bias use_sliding_window rope_interleaved")
    return Family(end_of_turn, causal | traits, switches, autoregressive=True)


LLADA_MOE = Family(
    "<|role_end|>",
    switches={"moe_router_score_function": "softmax"}
    | _off("moe_router_enable_expert_bias shared_expert_intermediate_size clip_qkv"),
    shape=_llada_moe_shape,
)
LLADA2 = Family(
    "<|role_end|>",
    traits={"attention": "block_causal"},
    switches={"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "norm_topk_prob": True}
    | _off("use_bias use_qkv_bias norm_head expert_capacity"),
    shape=_llada2_shape,
    names=LLADA2_NAMES,
    threshold=0.95,
    # SPD ruins a model that OPUT has not trained, so without such evidence the decoder is the safe one.
    published={
        r"Zigeng/DMax-(Math-)?16B": {"decoder": "spd:threshold=0.5"},
        r"Zigeng/DMax-Coder-16B": {"decoder": "spd:threshold=0.65"},
        r"inclusionAI/LLaDA2\.1-.+": {"decoder": "edit"},
    },
    decoders_in_code={rb"\bgenerate_spd\b": "spd:threshold=0.5", rb"\bediting_threshold\b": "edit"},
)
FAMILIES = {
    "llada": Family(
        "<|eot_id|>",
        switches={"block_type": "llama", "layer_norm_type": "rms", "activation_type": "silu"}
        | {"block_group_size": 1, "rope": True}
        | _off("alibi attention_layer_norm input_emb_norm scale_logits include_bias include_qkv_bias")
        | _off("clip_qkv multi_query_attention"),
        shape=_llada_shape,
        names=LLADA_NAMES,
    ),
    "lladamoe": LLADA_MOE,
    "llada2_moe": LLADA2,
    "llada2_moe_veomni": LLADA2,
    "Dream": Family("<|im_end|>", {"qkv_bias": True, "shift": True}),
    "sdar": Family(
        "<|im_end|>",
        {"qk_norm": True, "attention": "block_causal", "block_size": 4},
        threshold=0.85,
        unstated={"block_size": "4 for SDAR's Chat models, or the N of a name that ends in -bN"},
        published={r"JetLM/SDAR-[\d.]+B-Chat": {"block_size": 4}}
        | {rf"JetLM/SDAR-.+-b{size}": {"block_size": size} for size in (4, 8, 16, 32, 64)},
    ),
    "a2d-qwen3": Family(
        "<|im_end|>",
        {"qk_norm": True, "grid": "prompt_end"},
        template_options={"enable_thinking": False},
        unstated={"attention": "full for an mdlm model, or block_causal for a bd3lm one"},
        published={
            r"dllm-(hub|collection)/.+-mdlm-.+": {"attention": "full"},
            r"dllm-(hub|collection)/.+-bd3lm-.+": {"attention": "block_causal"},
        },
        trained_by_dllm=True,
    ),
    "llama": _autoregressive("<|eot_id|>"),
    "qwen2": _autoregressive("<|im_end|>", qkv_bias=True),
    "qwen3": _autoregressive("<|im_end|>", qk_norm=True),
}


def family_of(raw: Json) -> Family:
    model_type = raw.get("model_type")
    if model_type == "llada" and "num_experts" in raw:
        return LLADA_MOE
    require(
        model_type in FAMILIES,
        f"model_type {model_type!r} is not supported; use one of {', '.join(FAMILIES)}",
    )
    return FAMILIES[str(model_type)]

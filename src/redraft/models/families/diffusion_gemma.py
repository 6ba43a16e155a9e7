"""DiffusionGemma's text model. Its layers read the context causally, and denoise a canvas after it."""

from dataclasses import replace

from redraft.errors import require
from redraft.models.config import LayerSpec, ModelConfig, MoEConfig
from redraft.models.families.family import Family
from redraft.models.families.standard import (
    UNUSED,
    Json,
    Names,
    layer_names,
    read_rope,
    sliding_layers,
    standard_shape,
)

# A config may leave out whatever equals transformers' default.
DEFAULTS = {
    "head_dim": 256, "global_head_dim": 512, "sliding_window": 512, "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}  # fmt: skip
# generation_config.json's keys, and the decoder's.
SAMPLER_KEYS = {"max_denoising_steps": "steps"} | {
    key: key for key in ("t_max", "t_min", "entropy_bound", "stability_threshold", "confidence_threshold")
}
NAMES: Names = {
    "embedding": ("model.decoder.embed_tokens",),
    "self_conditioning.norm": ("model.decoder.self_conditioning.pre_norm",),
    "self_conditioning.mlp.gate_up": (
        "model.decoder.self_conditioning.gate_proj",
        "model.decoder.self_conditioning.up_proj",
    ),
    "self_conditioning.mlp.down": ("model.decoder.self_conditioning.down_proj",),
    "norm": ("model.decoder.norm",),
    "head": ("lm_head",),
    **layer_names(
        "model.decoder.layers",
        {
            "attention_norm": "input_layernorm",
            "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention.q_norm": "self_attn.q_norm",
            "attention.k_norm": "self_attn.k_norm",
            "attention.out": "self_attn.o_proj",
            "attention_output_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp.shared.gate_up": "mlp.gate_proj mlp.up_proj",
            "mlp.shared.down": "mlp.down_proj",
            "shared_output_norm": "post_feedforward_layernorm_1",
            "router_norm.weight": "router.scale",
            "mlp.router": "router.proj",
            "mlp.router.expert_scales": "router.per_expert_scale",
            "experts_norm": "pre_feedforward_layernorm_2",
            "mlp.experts_gate_up.weight": "experts.gate_up_proj",
            "mlp.experts_down.weight": "experts.down_proj",
            "mlp.experts_gate_up": "experts.{}.gate_proj experts.{}.up_proj",  # as quantising tools save them
            "mlp.experts_down": "experts.{}.down_proj",
            "experts_output_norm": "post_feedforward_layernorm_2",
            "mlp_output_norm": "post_feedforward_layernorm",
            "output_scale.open": "layer_scalar",
        },
    ),
    **layer_names("model.encoder.language_model.layers", {"output_scale.finished": "layer_scalar"}),
    UNUSED: ("model.encoder.vision_tower.", "model.encoder.embed_vision."),
}


def _shape(raw: Json) -> ModelConfig:
    text = DEFAULTS | raw["text_config"]
    for key, supported in {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}.items():
        require(text.get(key, supported) == supported, f"only {key}={supported!r} is supported")
    require(
        text.get("use_bidirectional_attention") != "all", "use_bidirectional_attention='all' is not supported"
    )
    config = standard_shape(text | {"rope_parameters": None, "rope_scaling": None})
    layers = range(config.layers)
    slides = sliding_layers(text, default=[(index + 1) % 6 != 0 for index in layers])
    slides[-1] = False  # whatever the config says, as in transformers
    # The published config has keys for all full layers, and transformers saves them for each.
    full = {
        "head_dim": text["global_head_dim"],
        "num_key_value_heads": text.get("num_global_key_value_heads"),
    }
    saved = {int(index): own for index, own in (text.get("per_layer_config") or {}).items()}
    moe = MoEConfig(
        layers=frozenset(layers),
        experts=text["num_experts"],
        top_k=text["top_k_experts"],
        width=text["moe_intermediate_size"],
        shared_width=config.mlp_width,
        normalise=True,
        logit_scale=config.hidden_size**-0.5,
        expert_scales=True,
    )

    def layer(index: int, spec: LayerSpec) -> LayerSpec:
        own = saved.get(index, {}) if "per_layer_config" in text or slides[index] else full
        head_dim = own.get("head_dim") or spec.head_dim
        rope = text["rope_parameters"]["sliding_attention" if slides[index] else "full_attention"]
        return replace(
            spec,
            kv_heads=own.get("num_key_value_heads") or spec.kv_heads,
            head_dim=head_dim,
            window=text["sliding_window"] if slides[index] else None,
            values_from_keys=not slides[index],
            rope=read_rope({}, rope, head_dim),
            query_scale=head_dim**0.5,  # its scores are not scaled
            qk_norm=True,
            value_norm=True,
            mlp_beside_experts=True,
            output_norms=True,
            output_scale=True,
            activation="gelu_tanh",
        )

    return replace(
        replace(config, moe=moe).with_layers(layer),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=text["final_logit_softcapping"],
        self_conditioning_width=config.mlp_width,
        block_size=raw.get("canvas_length", 256),
    )


def _sampler(config: ModelConfig, generation: Json) -> str:
    given = generation | (generation.get("sampler_config") or {})
    settings = [f"{ours}={given[key]}" for key, ours in SAMPLER_KEYS.items() if given.get(key) is not None]
    return f"entropy_bound:{','.join(settings)}" if settings else "entropy_bound"


FAMILY = Family(
    model_types=("diffusion_gemma",),
    shape=_shape,
    names=NAMES,
    traits={"attention": "block_causal", "grid": "prompt_end", "causal_context": True, "uniform_noise": True},
    end_of_turn="<turn|>",
    end_of_text="<eos>",
    decoder=_sampler,
)

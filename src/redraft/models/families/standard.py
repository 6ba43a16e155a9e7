"""The config keys and tensor names of transformers' Llama, which most families keep."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from redraft.errors import require
from redraft.models.config import LinearStretch, ModelConfig, Rope, RopeStretch

Json = dict[str, Any]
# Our module -> the published modules whose rows it stacks. "{}" is the layer, then the expert.
Names = Mapping[str, tuple[str, ...]]

STRETCHES: dict[str, Any] = {"default": None, "linear": LinearStretch, "llama3": RopeStretch}


def layer_names(prefix: str, names: dict[str, str]) -> Names:
    return {
        f"layers.{{}}.{ours}": tuple(f"{prefix}.{{}}.{name}" for name in theirs.split())
        for ours, theirs in names.items()
    }


STANDARD_NAMES: Names = {
    "embedding": ("model.embed_tokens",),
    "norm": ("model.norm",),
    "head": ("lm_head",),
    **layer_names(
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
    layer_names("model.layers", {"mlp.experts_gate_up": gate_up, "mlp.experts_down": down})
    for gate_up, down in [
        ("mlp.experts.gate_proj mlp.experts.up_proj", "mlp.experts.down_proj"),
        ("mlp.w1", "mlp.w2"),
    ]
]


def standard_shape(raw: Json) -> ModelConfig:
    heads = raw["num_attention_heads"]
    head_dim = raw.get("head_dim") or raw["hidden_size"] // heads
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    rope = read_rope(raw, {"rope_type": rope} if isinstance(rope, str) else rope, head_dim)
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
        rope_theta=rope.theta,
        rotary_dim=rope.dim,
        rope_stretch=rope.stretch,
        tied=raw.get("tie_word_embeddings", False),
    )


def read_rope(raw: Json, parameters: Json, head_dim: int) -> Rope:
    """Older configs keep the base and the rotary share in `raw`, outside RoPE's own parameters."""
    rope_type = str(parameters.get("rope_type", parameters.get("type", "default")))
    require(rope_type in STRETCHES, f"RoPE scaling {rope_type!r} is not supported")
    kind, settings = STRETCHES[rope_type], raw | parameters
    return Rope(
        theta=settings.get("rope_theta", 10_000),
        dim=int(head_dim * settings.get("partial_rotary_factor", 1)),
        stretch=kind and kind(**{key.name: parameters[key.name] for key in fields(kind)}),
    )


def sliding_layers(raw: Json, default: list[bool]) -> list[bool]:
    """Whether each layer has a window, by `layer_types` if the config has them."""
    kinds = raw.get("layer_types")
    if kinds is None:
        return default
    require(
        len(kinds) == len(default) and set(kinds) <= {"sliding_attention", "full_attention"},
        f"layer_types must be sliding_attention or full_attention for each of the {len(default)} layers",
    )
    return [kind == "sliding_attention" for kind in kinds]

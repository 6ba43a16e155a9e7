"""The config keys and tensor names of transformers' Llama, which most families keep."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from redraft.errors import require
from redraft.models.config import LinearStretch, ModelConfig, Proportional, Rope, RopeStretch, Stretch, Yarn

Json = dict[str, Any]
# Our module -> the published modules whose rows it stacks. "{}" is the layer, then the expert.
# A key may also name one of the module's tensors, whose published name is then given whole.
Names = Mapping[str, tuple[str, ...]]
UNUSED = "unused"  # a key of Names, for the beginnings of the names of tensors that are never read

STRETCHES: dict[str, Any] = {"linear": LinearStretch, "llama3": RopeStretch, "proportional": Proportional}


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
        context=_context(raw["max_position_embeddings"], rope),
        norm_eps=raw["rms_norm_eps"],
        rope_theta=rope.theta,
        rotary_dim=rope.dim,
        rope_stretch=rope.stretch,
        tied=raw.get("tie_word_embeddings", False),
    )


def _context(declared: int, rope: Rope) -> int:
    """Qwen's instructions for long texts add YaRN to a config, and leave its declared context as it was."""
    if isinstance(yarn := rope.stretch, Yarn):
        return max(declared, int(yarn.factor * yarn.original_max_position_embeddings))
    return declared


def read_rope(raw: Json, parameters: Json, head_dim: int) -> Rope:
    """Older configs keep the base and the rotary share in `raw`, outside RoPE's own parameters."""
    settings, stretch = raw | parameters, _read_stretch(raw, parameters)
    share = 1 if isinstance(stretch, Proportional) else settings.get("partial_rotary_factor", 1)
    return Rope(theta=settings.get("rope_theta", 10_000), dim=int(head_dim * share), stretch=stretch)


def _read_stretch(raw: Json, parameters: Json) -> Stretch | None:
    rope_type = str(parameters.get("rope_type", parameters.get("type", "default")))
    if rope_type == "default":
        return None
    if rope_type == "yarn":
        return _read_yarn(raw, {key: value for key, value in parameters.items() if value is not None})
    require(rope_type in STRETCHES, f"RoPE scaling {rope_type!r} is not supported")
    kind = STRETCHES[rope_type]
    return kind(**{key.name: parameters[key.name] for key in fields(kind)})


def _read_yarn(raw: Json, given: Json) -> Yarn:
    """With transformers' defaults for what is not given."""
    context = raw["max_position_embeddings"]
    original = (raw | given).get("original_max_position_embeddings") or context
    factor = given.get("factor", context / original)
    require(factor > 0 and original > 0, "YaRN's factor and original context must be positive")

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    scales = given.get("mscale"), given.get("mscale_all_dim")
    usual = magnitude(given["mscale"]) / magnitude(given["mscale_all_dim"]) if all(scales) else magnitude(1)
    settings = {"factor": factor, "original_max_position_embeddings": original, "attention_factor": usual}
    return Yarn(**settings | {key.name: given[key.name] for key in fields(Yarn) if key.name in given})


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

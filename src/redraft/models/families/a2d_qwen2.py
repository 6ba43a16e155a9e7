"""dllm's conversions of Qwen2.5."""

from dataclasses import replace

from redraft.models.families import a2d_qwen3

FAMILY = replace(
    a2d_qwen3.FAMILY,
    model_types=("a2d-qwen2",),
    traits={"qkv_bias": True, "grid": "prompt_end"},
    template_options={},
)

"""Qwen3: a Llama with norms on queries and keys."""

from redraft.models.families.family import CAUSAL, Family, off

FAMILY = Family(
    model_types=("qwen3",),
    traits=CAUSAL | {"qk_norm": True},
    switches=off("mlp_bias use_sliding_window rope_interleaved"),
    autoregressive=True,
    end_of_turn="<|im_end|>",
)

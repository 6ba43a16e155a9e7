"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values."""

from redraft.models.families.family import CAUSAL, Family, off

FAMILY = Family(
    model_types=("qwen2",),
    traits=CAUSAL | {"qkv_bias": True},
    switches=off("mlp_bias use_sliding_window rope_interleaved"),
    autoregressive=True,
    end_of_turn="<|im_end|>",
)

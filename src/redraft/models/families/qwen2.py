"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values."""

from dataclasses import replace

from redraft.models.families import llama
from redraft.models.families.family import CAUSAL

FAMILY = replace(
    llama.FAMILY, model_types=("qwen2",), traits=CAUSAL | {"qkv_bias": True}, end_of_turn="<|im_end|>"
)

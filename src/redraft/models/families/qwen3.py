"""Qwen3: a Llama with norms on queries and keys."""

from dataclasses import replace

from redraft.models.families import llama
from redraft.models.families.family import CAUSAL

FAMILY = replace(
    llama.FAMILY, model_types=("qwen3",), traits=CAUSAL | {"qk_norm": True}, end_of_turn="<|im_end|>"
)

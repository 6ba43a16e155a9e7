"""Fast-dLLM v2: a block-causal Qwen2.5, which keeps its next-token shift."""

from dataclasses import replace

from redraft.models.families.family import Family, off
from redraft.models.families.standard import standard_shape

FAMILY = Family(
    model_types=("Fast_dLLM_Qwen",),
    shape=lambda raw: replace(standard_shape(raw), block_size=raw.get("bd_size", 32)),
    traits={"qkv_bias": True, "attention": "block_causal", "shift": True, "seeded": True},
    switches=off("use_sliding_window"),
    mask_token="|<MASK>|",
    end_of_turn="<|im_end|>",
    decoder=lambda config, generation: "threshold:threshold=0.9,sub_block=8",
)

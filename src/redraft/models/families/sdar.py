"""SDAR: a block-causal Qwen3, whose config does not say how long its blocks are."""

from redraft.models.families.family import Family

FAMILY = Family(
    model_types=("sdar",),
    traits={"qk_norm": True, "attention": "block_causal", "block_size": 4},
    end_of_turn="<|im_end|>",
    threshold=0.85,
    unstated={"block_size": "4 for SDAR's Chat models, or the N of a name that ends in -bN"},
    published={r"JetLM/SDAR-[\d.]+B-Chat": {"block_size": 4}}
    | {rf"JetLM/SDAR-.+-b{size}": {"block_size": size} for size in (4, 8, 16, 32, 64)},
)

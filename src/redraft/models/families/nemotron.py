"""Nemotron-Labs-Diffusion: a Llama whose causal rows predict the next token, and open rows their own."""

from redraft.models.families.family import Family, off
from redraft.models.families.standard import STANDARD_NAMES, Names, layer_names

NAMES: Names = {
    **{
        ours: tuple(name.replace("model.", "encoder.", 1) for name in theirs)
        for ours, theirs in STANDARD_NAMES.items()
    },
    "head": ("diffusion_head",),
    **layer_names(
        "base_model.model.encoder.layers",
        {
            "attention.adapter_down": "self_attn.o_proj.lora_A",
            "attention.adapter_up": "self_attn.o_proj.lora_B",
        },
    ),
}

FAMILY = Family(
    model_types=("nemotron_labs_diffusion",),
    names=NAMES,
    traits={"attention": "block_causal", "grid": "prompt_end", "causal_context": True, "seeded": True},
    switches={"dlm_paradigm": "bidirectional"} | off("mlp_bias sliding_window"),
    end_of_turn="<|im_end|>",
)

"""Llama, and the models that share its layout, such as SmolLM2."""

from redraft.models.families.family import CAUSAL, Family, off

FAMILY = Family(
    model_types=("llama",),
    traits=CAUSAL,
    switches=off("mlp_bias use_sliding_window rope_interleaved"),
    autoregressive=True,
    end_of_turn="<|eot_id|>",
)

"""iLLaDA: a plain Llama with full attention."""

from redraft.models.families.family import Family, off

FAMILY = Family(
    model_types=("illada",),
    switches=off("mlp_bias layer_norm_eps"),
    mask_token="<[MASK]>",
    end_of_turn="<[EOS]>",
)

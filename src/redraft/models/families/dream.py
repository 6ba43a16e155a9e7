"""Dream: a Qwen2 made bidirectional, which keeps its next-token shift."""

from redraft.models.families.family import Family

FAMILY = Family(model_types=("Dream",), traits={"qkv_bias": True, "shift": True}, end_of_turn="<|im_end|>")

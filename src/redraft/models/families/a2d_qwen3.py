"""dllm's conversions of Qwen3. Bidirectional (mdlm) and block-causal (bd3lm) ones have the same config."""

import pickletools
import zipfile
from itertools import pairwise
from pathlib import Path

from redraft.models.families.family import Family
from redraft.models.families.standard import Json

TRAINING_ARGUMENTS_FILE = "training_args.bin"
PICKLE_BOOKKEEPING = ("BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME")


def _dllm_arguments(folder: Path) -> Json:
    """dllm saves its trainer's arguments beside the weights. Only its bd3lm trainer has a block size."""
    try:
        with zipfile.ZipFile(folder / TRAINING_ARGUMENTS_FILE) as archive:
            [pickled] = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        # The opcodes are listed and not executed. Each field's value comes straight after its name.
        values = [
            {"NEWTRUE": True, "NEWFALSE": False}.get(opcode.name, argument)
            for opcode, argument, _ in pickletools.genops(pickled)
            if opcode.name not in PICKLE_BOOKKEEPING
        ]
    except (OSError, ValueError, zipfile.BadZipFile):
        return {}
    following = {name: value for name, value in pairwise(values) if type(name) is str}
    if "time_epsilon" not in following:  # another trainer's
        return {}
    traits: Json = {"attention": "full", "shift": following.get("right_shift_logits") is True}
    if "block_size" in following:
        traits |= {"attention": "block_causal", "block_size": following["block_size"]}
    return traits


FAMILY = Family(
    model_types=("a2d-qwen3",),
    traits={"qk_norm": True, "grid": "prompt_end"},
    end_of_turn="<|im_end|>",
    template_options={"enable_thinking": False},
    unstated={"attention": "full for an mdlm model, or block_causal for a bd3lm one"},
    published={
        r"dllm-(hub|collection)/.+-mdlm-.+": {"attention": "full"},
        r"dllm-(hub|collection)/.+-bd3lm-.+": {"attention": "block_causal"},
    },
    evidence=_dllm_arguments,
    evidence_files=(TRAINING_ARGUMENTS_FILE,),
)

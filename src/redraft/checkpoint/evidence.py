"""What a checkpoint's other files and its hub id say of the traits that config.json leaves out.

A folder's own name is no evidence, since anyone may choose it. Files are only searched, never run.
"""

import pickletools
import re
import zipfile
from itertools import pairwise
from pathlib import Path

from redraft.checkpoint.hub import cached_id
from redraft.models.families import Family, Json

TRAINING_ARGUMENTS_FILE = "training_args.bin"
PICKLE_BOOKKEEPING = ("BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME")


def gather_evidence(folder: Path, family: Family, hub_id: str | None) -> Json:
    """ModelConfig traits, and perhaps a "decoder". The more specific source wins."""
    found = _decoder_in_code(folder, family)
    if family.trained_by_dllm:
        found |= _dllm_arguments(folder / TRAINING_ARGUMENTS_FILE)
    return found | _published(hub_id or _hub_id_in_path(folder), family)


def _hub_id_in_path(folder: Path) -> str:
    """ModelScope's cache keeps a model in owner/name, and spells the name's dots as ___."""
    folder = folder.resolve()
    return cached_id(folder) or f"{folder.parent.name}/{folder.name.replace('___', '.')}"


def _published(hub_id: str, family: Family) -> Json:
    matches = (facts for pattern, facts in family.published.items() if re.fullmatch(pattern, hub_id, re.I))
    return next(matches, {})


def _decoder_in_code(folder: Path, family: Family) -> Json:
    """Authors ship the decoder that a model was trained for in its modelling code."""
    for marker, decoder in family.decoders_in_code.items():
        if any(re.search(marker, path.read_bytes()) for path in folder.glob("modeling_*.py")):
            return {"decoder": decoder}
    return {}


def _dllm_arguments(path: Path) -> Json:
    """dllm saves its trainer's arguments beside the weights. Only its bd3lm trainer has a block size."""
    try:
        with zipfile.ZipFile(path) as archive:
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

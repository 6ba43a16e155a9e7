"""Writes a checkpoint in its family's published layout."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from redraft.checkpoint.checkpoint import (
    DESCRIPTION_FILES,
    RECORD_FILE,
    RECORD_VERSION,
    RECORDED_TRAITS,
    Checkpoint,
)
from redraft.errors import RedraftError
from redraft.utils.files import copy_file, read_json, replacing, write_json

FOR_OTHER_TOOLS = ("*.py", "*processor_config.json")
TYING_KEYS = ("tie_word_embeddings", "weight_tying")


def copy_description(source: Path, target: Path, config: dict[str, Any] | None = None) -> None:
    """`config` holds changes to config.json.

    Modelling code and image settings go along unread, since other tools cannot load the model without them.
    """
    for name in [*DESCRIPTION_FILES, *(path.name for each in FOR_OTHER_TOOLS for path in source.glob(each))]:
        if name == "config.json" and config:
            write_json(target / name, read_json(source / name) | config)
        elif (source / name).exists():
            copy_file(source / name, target / name)


def save_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    with replacing(folder / "model.safetensors") as draft:
        try:
            save_file(tensors, draft, metadata={"format": "pt"})
        except SafetensorError as error:
            raise RedraftError(f"cannot write the weights in {folder}: {error}") from None


def save_checkpoint(
    tensors: dict[str, Tensor], source: Checkpoint, folder: Path, record: dict[str, Any]
) -> None:
    """The record goes first: weights without it would be decoded under the family's traits, not their own."""
    declared = read_json(source.folder / "config.json")
    # Other loaders drop a stored head if the config calls it tied.
    untied = {key: False for key in TYING_KEYS if declared.get(key) and not source.config.tied}
    copy_description(source.folder, folder, untied)
    traits = {key: getattr(source.config, key) for key in RECORDED_TRAITS}
    write_json(folder / RECORD_FILE, {"format_version": RECORD_VERSION} | traits | record)
    save_weights(tensors, folder)

"""Writes a checkpoint in its family's published layout."""

from pathlib import Path
from typing import Any

from torch import Tensor

from redraft.checkpoint.checkpoint import (
    Checkpoint,
)
from redraft.checkpoint.writing import copy_description, save_weights, write_record
from redraft.utils.files import read_json

TYING_KEYS = ("tie_word_embeddings", "weight_tying")


def save_checkpoint(
    tensors: dict[str, Tensor], source: Checkpoint, folder: Path, record: dict[str, Any]
) -> None:
    """The record goes first: weights without it would be decoded under the family's traits, not their own."""
    declared = read_json(source.folder / "config.json")
    # Other loaders drop a stored head if the config calls it tied.
    untied = {key: False for key in TYING_KEYS if declared.get(key) and not source.config.tied}
    copy_description(source.folder, folder, untied)
    write_record(source, folder, record)
    save_weights(tensors, folder)

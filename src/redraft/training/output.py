"""What a training run writes: a checkpoint in its family's published layout, and the state to resume from."""

import pickle
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from redraft.errors import RedraftError, require
from redraft.files import copy_file, replacing, write_json
from redraft.models.checkpoint import (
    DESCRIPTION_FILES,
    RECORD_FILE,
    RECORD_VERSION,
    RECORDED_TRAITS,
    Checkpoint,
)
from redraft.training.recipe import Recipe

STATE_FILE = "training-state.pt"
STATE_VERSION = 1
CURVES_FOLDER = "tensorboard"
# A run may be lengthened or moved; any other change would make it a different run.
FREE_ON_RESUME = (
    "steps", "epochs", "save_every", "device", "compile", "output", "validation_data", "validation_count",
    "decoder", "micro_batch_size", "gradient_checkpointing",
)  # fmt: skip


def copy_description(source: Path, target: Path) -> None:
    """The family's modelling code goes along unread, since other tools cannot load the weights without it."""
    for path in [*(source / name for name in DESCRIPTION_FILES), *source.glob("*.py")]:
        if path.exists():
            copy_file(path, target / path.name)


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
    copy_description(source.folder, folder)
    traits = {key: getattr(source.config, key) for key in RECORDED_TRAITS}
    write_json(folder / RECORD_FILE, {"format_version": RECORD_VERSION} | traits | record)
    save_weights(tensors, folder)


def save_state(recipe: Recipe, data_digest: int, state: dict[str, Any]) -> None:
    header = {"format_version": STATE_VERSION, "identity": _identity(recipe, data_digest)}
    with replacing(Path(recipe.output) / STATE_FILE) as draft, draft.open("wb") as file:
        try:
            torch.save(header | state, file)
        except RuntimeError as error:  # torch's archive writer hides the system's error behind its own
            raise error.__context__ or error from None


def load_state(recipe: Recipe, data_digest: int) -> dict[str, Any] | None:
    """None if the output folder is new. One that holds anything but this same run is refused."""
    folder = Path(recipe.output)
    if not (folder / STATE_FILE).exists():
        held = {path.name for path in folder.glob("[!.]*")} - {CURVES_FOLDER}
        require(
            not held and not folder.is_file(), f"{folder} already holds something else; choose another output"
        )
        return None
    try:
        state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError):
        raise RedraftError(
            f"{folder / STATE_FILE} is damaged; train on from {folder} into a new output"
        ) from None
    require(state["format_version"] == STATE_VERSION, f"{folder} was written by a later Redraft; upgrade")
    saved = _later_settings() | state["identity"]
    changed = [key for key, value in _identity(recipe, data_digest).items() if saved[key] != value]
    require(not changed, f"{folder} holds a run with other {', '.join(changed)}; choose another output")
    return state


def _later_settings() -> dict[str, Any]:
    """A state that does not name a setting was trained as its default trains."""
    return {field.name: field.default for field in fields(Recipe)}


def _identity(recipe: Recipe, data_digest: int) -> dict[str, Any]:
    settings = {key: value for key, value in asdict(recipe).items() if key not in FREE_ON_RESUME}
    return settings | {"data": data_digest}

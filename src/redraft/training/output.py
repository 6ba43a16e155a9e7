"""What a training run writes: a checkpoint in its family's published layout, and the state to resume from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from redraft.errors import require
from redraft.files import copy_file, replacing, write_json
from redraft.models.checkpoint import (
    DESCRIPTION_FILES,
    RECORD_FILE,
    RECORD_VERSION,
    RECORDED_TRAITS,
    Checkpoint,
)
from redraft.models.layout import published_tensors
from redraft.models.transformer import Transformer
from redraft.training.recipe import Recipe

STATE_FILE = "training-state.pt"
STATE_VERSION = 1
# A run may be lengthened or moved; any other change would make it a different run.
FREE_ON_RESUME = (
    "steps",
    "epochs",
    "save_every",
    "device",
    "compile",
    "output",
    "validation_data",
    "decoder",
)


def copy_description(source: Path, target: Path) -> None:
    for name in DESCRIPTION_FILES:
        if (source / name).exists():
            copy_file(source / name, target / name)


def save_checkpoint(
    model: Transformer, source: Checkpoint, folder: Path, dtype: torch.dtype, record: dict[str, Any]
) -> None:
    copy_description(source.folder, folder)
    traits = {key: getattr(source.config, key) for key in RECORDED_TRAITS}
    tensors = {
        name: tensor.to(
            "cpu", torch.float32 if name.endswith("expert_bias") else dtype, copy=True
        ).contiguous()
        for name, tensor in published_tensors(model, source.family.names).items()
    }
    with replacing(folder / "model.safetensors") as draft:
        save_file(tensors, draft, metadata={"format": "pt"})
        write_json(folder / RECORD_FILE, {"format_version": RECORD_VERSION} | traits | record)


def save_state(recipe: Recipe, data_digest: int, state: dict[str, Any]) -> None:
    with replacing(Path(recipe.output) / STATE_FILE) as draft, draft.open("wb") as file:
        torch.save(
            {"format_version": STATE_VERSION, "identity": _identity(recipe, data_digest)} | state, file
        )


def load_state(recipe: Recipe, data_digest: int) -> dict[str, Any] | None:
    """None if the output folder is new. One that holds anything but this same run is refused."""
    folder = Path(recipe.output)
    if not (folder / STATE_FILE).exists():
        require(
            not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*"))),
            f"{folder} already holds something else; choose another output",
        )
        return None
    state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
    require(state["format_version"] == STATE_VERSION, f"{folder} was written by a later Redraft; upgrade")
    identity = _identity(recipe, data_digest)
    changed = [key for key, value in state["identity"].items() if identity[key] != value]
    require(not changed, f"{folder} holds a run with other {', '.join(changed)}; choose another output")
    return state


def _identity(recipe: Recipe, data_digest: int) -> dict[str, Any]:
    return {key: value for key, value in asdict(recipe).items() if key not in FREE_ON_RESUME} | {
        "data": data_digest
    }

"""The state that a run resumes from, and the check that it is this same run's."""

import pickle
from collections.abc import Collection
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

import torch

from redraft.errors import RedraftError, require
from redraft.training.settings import LoopSettings
from redraft.utils.files import replacing
from redraft.utils.identity import Identity, as_stored, differences

STATE_FILE = "training-state.pt"
STATE_VERSION = 2  # version 1 knew its model by path alone
CURVES_FOLDER = "tensorboard"


def load_state(folder: Path, own_folders: Collection[str]) -> dict[str, Any] | None:
    """None if the output folder is new. One that holds anything but a run is refused."""
    path = folder / STATE_FILE
    if not path.exists():
        held = {each.name for each in folder.glob("[!.]*")} - {CURVES_FOLDER, *own_folders}
        require(
            not held and not folder.is_file(), f"{folder} already holds something else; choose another output"
        )
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = state["format_version"]
    except (RuntimeError, OSError, KeyError, ValueError, pickle.UnpicklingError):
        raise RedraftError(f"{path} is damaged; train on from {folder} into a new output") from None
    require(version <= STATE_VERSION, f"{folder} was written by a later Redraft; upgrade")
    return state


def save_state(folder: Path, identity: Identity, state: dict[str, Any]) -> None:
    with replacing(folder / STATE_FILE) as draft, draft.open("wb") as file:
        try:
            torch.save({"format_version": STATE_VERSION, "identity": identity} | state, file)
        except RuntimeError as error:  # torch's archive writer hides the system's error behind its own
            raise error.__context__ or error from None


def run_identity(recipe: LoopSettings, contents: Identity) -> Identity:
    settings = {key: value for key, value in asdict(recipe).items() if key not in recipe.FREE_ON_RESUME}
    return as_stored(settings | contents)


def require_same_run(state: dict[str, Any], recipe: LoopSettings, identity: Identity) -> None:
    # A state that does not name a setting was trained as its default trains.
    defaults = {
        field.name: field.default
        for field in fields(recipe)
        if field.name in identity and field.default is not MISSING
    }
    earlier = defaults | state["identity"]
    if state["format_version"] == 1:
        identity = {key: value for key, value in identity.items() if key in earlier}
        if Path(earlier["model"]).resolve() == Path(recipe.model).resolve():
            del earlier["model"]
        else:
            identity["model"] = recipe.model
    changed = ", ".join(name.removeprefix("the ") for name in differences(earlier, identity))
    require(not changed, f"{recipe.output} holds a run with other {changed}; choose another output")

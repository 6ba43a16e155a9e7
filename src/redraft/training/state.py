"""The state that a run resumes from, and the check that it is this same run's."""

import pickle
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from redraft.errors import RedraftError, require
from redraft.files import replacing
from redraft.training.settings import LoopSettings

STATE_FILE = "training-state.pt"
STATE_VERSION = 1
CURVES_FOLDER = "tensorboard"


class SavedState:
    def __init__(self, recipe: LoopSettings, contents: Mapping[str, object]) -> None:
        self.recipe, self.folder = recipe, Path(recipe.output)
        self.path = self.folder / STATE_FILE
        settings = {key: value for key, value in asdict(recipe).items() if key not in recipe.FREE_ON_RESUME}
        self.identity = settings | dict(contents)

    def save(self, state: dict[str, Any]) -> None:
        header = {"format_version": STATE_VERSION, "identity": self.identity}
        with replacing(self.path) as draft, draft.open("wb") as file:
            try:
                torch.save(header | state, file)
            except RuntimeError as error:  # torch's archive writer hides the system's error behind its own
                raise error.__context__ or error from None

    def load(self, own_folders: Collection[str]) -> dict[str, Any] | None:
        """None if the output folder is new. One that holds anything but this same run is refused."""
        folder = self.folder
        if not self.path.exists():
            held = {path.name for path in folder.glob("[!.]*")} - {CURVES_FOLDER, *own_folders}
            require(
                not held and not folder.is_file(),
                f"{folder} already holds something else; choose another output",
            )
            return None
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except (RuntimeError, pickle.UnpicklingError):
            raise RedraftError(f"{self.path} is damaged; train on from {folder} into a new output") from None
        require(state["format_version"] == STATE_VERSION, f"{folder} was written by a later Redraft; upgrade")
        # A state that does not name a setting was trained as its default trains.
        saved = {field.name: field.default for field in fields(self.recipe)} | state["identity"]
        changed = [key for key, value in self.identity.items() if saved.get(key) != value]
        require(not changed, f"{folder} holds a run with other {', '.join(changed)}; choose another output")
        return state

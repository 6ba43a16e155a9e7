"""Writes the files of a checkpoint."""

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
from redraft.checkpoint.weights import INDEX_FILE
from redraft.errors import RedraftError
from redraft.utils.files import copy_file, read_json, replacing, write_json

FOR_OTHER_TOOLS = ("*.py", "*processor_config.json")
SHARD_BYTES = 2**29


def copy_description(source: Path, target: Path, config: dict[str, Any] | None = None) -> None:
    """`config` holds changes to config.json.

    Modelling code and image settings go along unread, since other tools cannot load the model without them.
    """
    for name in [*DESCRIPTION_FILES, *(path.name for each in FOR_OTHER_TOOLS for path in source.glob(each))]:
        if name == "config.json" and config:
            write_json(target / name, read_json(source / name) | config)
        elif (source / name).exists():
            copy_file(source / name, target / name)


def write_record(source: Checkpoint, folder: Path, record: dict[str, Any]) -> None:
    traits = {key: getattr(source.config, key) for key in RECORDED_TRAITS}
    write_json(folder / RECORD_FILE, {"format_version": RECORD_VERSION} | traits | record)


def save_weights(tensors: dict[str, Tensor], folder: Path, name: str = "model.safetensors") -> None:
    with replacing(folder / name) as draft:
        try:
            save_file(tensors, draft, metadata={"format": "pt"})
        except SafetensorError as error:
            raise RedraftError(f"cannot write the weights in {folder}: {error}") from None


class ShardWriter:
    """Takes tensors as they are made, and holds no more than a file's worth of them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._shards = folder, 0
        self._waiting: dict[str, Tensor] = {}
        self._files: dict[str, str] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        self._waiting |= {
            name: each.detach().contiguous().to("cpu", copy=True) for name, each in tensors.items()
        }
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= SHARD_BYTES:
            self._write()

    def close(self) -> None:
        if self._waiting:
            self._write()
        write_json(self.folder / INDEX_FILE, {"weight_map": self._files})

    def _write(self) -> None:
        self._shards += 1
        name = f"model-{self._shards:05}.safetensors"
        save_weights(self._waiting, self.folder, name)
        self._files |= dict.fromkeys(self._waiting, name)
        self._waiting = {}

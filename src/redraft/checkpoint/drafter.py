"""A drafter's folder: finding it, matching it to its target, and reading and writing its weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from redraft.checkpoint.checkpoint import ASSETS, Checkpoint
from redraft.checkpoint.hub import find_folder
from redraft.checkpoint.identity import weights_digest
from redraft.errors import RedraftError, require
from redraft.kernels.quantization import Quantized, quantize
from redraft.models.drafter import Drafter
from redraft.models.rope import rope_frequencies
from redraft.quantization.formats.saved import Saved
from redraft.utils.files import read_json, replacing, write_json
from redraft.utils.identity import DIGEST_PREFIX

CONFIG_FILE, WEIGHTS_FILE = "drafter.json", "drafter.safetensors"
DRAFTER_VERSION = 1
PACKAGED = ASSETS / "smollm2-360m-drafter"
SCALES = ".scales"


@dataclass(frozen=True)
class StoredDrafter:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def open(cls, name: str | Path) -> "StoredDrafter":
        folder = find_folder(name, "drafter", [CONFIG_FILE, WEIGHTS_FILE])
        config = read_json(folder / CONFIG_FILE)
        require(config, f"{name} has no {CONFIG_FILE}; make a drafter with redraft train --objective drafter")
        require(
            config.get("format_version") == DRAFTER_VERSION,
            f"{folder / CONFIG_FILE} has format {config.get('format_version')}; upgrade Redraft to read it",
        )
        for key in ("target", "target_shape", "target_weights", "layers", "slots"):
            require(key in config, f"{folder / CONFIG_FILE} lacks {key}; restore it")
        return cls(folder, config)

    @cached_property
    def digest(self) -> str:
        return DIGEST_PREFIX + hashlib.sha256((self.folder / WEIGHTS_FILE).read_bytes()).hexdigest()

    def may_fit(self, target: Checkpoint) -> bool:
        """Which needs no weights, so that most models are ruled out before they are downloaded or read."""
        return target.config.autoregressive and self.config["target_shape"] == shape_of(target)

    def fits(self, target: Checkpoint) -> bool:
        """A model that Redraft quantised and saved keeps the drafter of its source."""
        if not self.may_fit(target):
            return False
        saved = target.stored_as
        digest = (
            saved.source_weights if isinstance(saved, Saved) else weights_digest(target.with_weights().folder)
        )
        return self.config["target_weights"] == digest

    def load(self, target: Checkpoint) -> Drafter:
        """In float32, on the CPU."""
        try:
            stored = load_file(self.folder / WEIGHTS_FILE)
            tensors = {
                key: Quantized(tensor, stored[key + SCALES]).dequantize()
                if tensor.dtype == torch.int8
                else tensor
                for key, tensor in stored.items()
                if not key.endswith(SCALES)
            }
            with torch.device("meta"):
                drafter = Drafter(
                    target.config, self.config["layers"], self.config["slots"], len(tensors["vocabulary"])
                )
            drafter.load_state_dict(tensors, assign=True)
        except (OSError, SafetensorError, KeyError, TypeError, RuntimeError):
            raise RedraftError(
                f"the drafter in {self.folder} is incomplete or damaged; copy it again"
            ) from None
        drafter.frequencies = rope_frequencies(target.config)
        return drafter.requires_grad_(False)


def choose_drafter(name: str | Path | None, target: Checkpoint) -> StoredDrafter | None:
    """`auto` is the packaged drafter where it fits the target's weights, and otherwise none."""
    if name in (None, "none"):
        return None
    drafter = StoredDrafter.open(PACKAGED if name == "auto" else name)
    if drafter.fits(target):
        return drafter
    require(
        name == "auto",
        f"the drafter {name} was trained for other weights (those of {drafter.config['target']}) "
        f"than {target.name}'s; train one for this model with redraft train --objective drafter",
    )
    return None


def shape_of(target: Checkpoint) -> list[int]:
    config = target.config
    return [
        config.vocab_size,
        config.hidden_size,
        config.layers,
        config.heads,
        config.kv_heads,
        config.mlp_width,
    ]


def save_drafter(
    folder: Path, drafter: Drafter, tensors: Mapping[str, Tensor], target: Checkpoint, record: dict[str, Any]
) -> None:
    """Matrices are stored in int8, with a scale for each row. A draft need not be exact."""
    stored = {}
    for key, tensor in tensors.items():
        if tensor.ndim == 2 and key.endswith(".weight"):
            stored[key], stored[key + SCALES], _ = quantize(tensor, "int8")
        else:
            stored[key] = tensor
    with replacing(folder / WEIGHTS_FILE) as draft:
        draft.write_bytes(save(stored))
    described = {
        "format_version": DRAFTER_VERSION,
        "target": target.name,
        "target_shape": shape_of(target),
        "target_weights": weights_digest(target.folder),
        "layers": drafter.target_layers,
        "slots": drafter.slots,
    }
    write_json(folder / CONFIG_FILE, described | record)

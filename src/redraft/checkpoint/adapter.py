"""A PEFT LoRA's folder: finding it, and reading its settings and tensors."""

import hashlib
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from redraft.checkpoint.hub import find_folder
from redraft.errors import RedraftError, require
from redraft.utils.files import read_json
from redraft.utils.identity import digest

CONFIG_FILE, WEIGHTS_FILE, PICKLED_FILE = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# Each makes the adapter something other than a change to the weights of linear modules and embeddings.
UNSUPPORTED = (
    "alora_invocation_tokens", "arrow_config", "layer_replication", "target_parameters",
    "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
# These change the base weights before training begins.
REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    settings: dict[str, Any]

    @classmethod
    def open(cls, name: str | Path) -> "Adapter":
        folder = find_folder(name, "adapter", [CONFIG_FILE], [WEIGHTS_FILE, PICKLED_FILE])
        settings = read_json(folder / CONFIG_FILE)
        require(settings, f"{name} has no {CONFIG_FILE}; name what PEFT's save_pretrained wrote")
        merge = "merge it with PEFT's merge_and_unload, and load the result as the model"
        kind, init = settings.get("peft_type"), str(settings.get("init_lora_weights")).lower()
        require(kind == "LORA", f"the adapter {name} is of type {kind}, and only LORA is read; {merge}")
        for key in UNSUPPORTED:
            require(not settings.get(key), f"the adapter {name} sets {key}, which is not supported; {merge}")
        require(
            not init.startswith(REWRITING_INITS),
            f"the adapter {name} needs weights altered by {init}; {merge}",
        )
        patterns = settings.get("alpha_pattern") or {}
        require(
            isinstance(patterns, dict)
            and all(
                type(alpha) in (int, float) for alpha in (settings.get("lora_alpha"), *patterns.values())
            ),
            f"{folder / CONFIG_FILE} needs numbers for lora_alpha and in alpha_pattern; restore it",
        )
        adapter = cls(str(name), folder.resolve(), settings)
        require(adapter.file.exists(), f"{name} has no {WEIGHTS_FILE}; copy or download it again")
        return adapter

    @property
    def file(self) -> Path:
        safe, pickled = self.folder / WEIGHTS_FILE, self.folder / PICKLED_FILE
        return pickled if pickled.exists() and not safe.exists() else safe

    @property
    def digest(self) -> str:
        with self.file.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        return digest(
            [content, *(self.settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora"))]
        )

    def tensors(self) -> dict[str, Tensor]:
        try:
            if self.file.name == WEIGHTS_FILE:
                return load_file(self.file)
            return torch.load(self.file, map_location="cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
            raise RedraftError(f"{self.file} is truncated or damaged; copy or download it again") from None

    def scale(self, module: str, rank: int) -> float:
        """The factor on the low-rank product of the module with this published name."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self.settings["lora_alpha"])
        return alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)

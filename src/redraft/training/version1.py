"""What it takes to resume a run whose state is in version 1, which kept no digest of the model."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from redraft.checkpoint.checkpoint import RECORD_FILE
from redraft.checkpoint.weights import StoredWeights
from redraft.errors import require
from redraft.training.data import Example
from redraft.utils.files import read_json


def data_checksum(examples: Sequence[Example]) -> int:
    return zlib.crc32(np.concatenate([example.tokens for example in examples]).data)


def require_same_base(merged: Mapping[str, Tensor], folder: Path, step: int) -> None:
    """Adapters fit only the weights that they were trained on, and with those they give the saved model."""
    if not (folder / "model.safetensors").exists():
        return
    saved = StoredWeights(folder)
    # After a crash the model can be a save behind the state. Only what has no adapter must agree then.
    in_step = read_json(folder / RECORD_FILE).get("training", [{}])[-1].get("steps") == step
    for name, tensor in merged.items():
        if in_step or tensor.ndim == 1:
            same = saved.shapes.get(name) == tensor.shape and _close(saved.read(name), tensor)
            require(same, f"{folder} holds a run with other weights; choose another output")


def _close(saved: Tensor, merged: Tensor) -> bool:
    """Another device may round a merged weight the other way."""
    rounding = max(torch.finfo(merged.dtype).eps, 1e-5)
    return bool((saved.float() - merged.float()).norm() <= rounding * saved.float().norm())

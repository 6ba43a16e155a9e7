"""Chooses a precision and budgets memory, then puts an engine together."""

from dataclasses import dataclass
from math import prod

import torch

from redraft.devices import free_memory, pick_device
from redraft.engine.engine import Engine
from redraft.engine.kv import KVPool, bytes_per_token
from redraft.engine.runner import Runner
from redraft.engine.scheduler import Scheduler
from redraft.errors import require
from redraft.kernels.cpu import has_fbgemm
from redraft.models.checkpoint import Checkpoint
from redraft.models.loader import load_model
from redraft.models.packed import pack_for_cpu
from redraft.models.weights import Weights
from redraft.settings import check_range, check_types, require_known

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KV_SHARE = 0.6  # of the memory that the weights leave; activations need the rest
STEP_TOKENS = {"cuda": 8192, "cpu": 2048, "mps": 2048}


@dataclass(frozen=True)
class EngineSettings:
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    kv_tokens: int | None = None
    max_batch: int = 64

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "kv_tokens max_batch", 1)


def build_engine(checkpoint: Checkpoint, weights: Weights, settings: EngineSettings) -> Engine:
    config, device = checkpoint.config, pick_device(settings.device)
    dtype = _pick_dtype(settings.dtype, weights.dtype, device)
    _check_room(
        sum(map(prod, weights.shapes.values())) * dtype.itemsize, device, "the model", "a smaller dtype"
    )
    finish = pack_for_cpu if device.type == "cpu" else lambda module: module
    model = load_model(config, checkpoint.family.names, weights, device, dtype, finish).requires_grad_(False)

    # A CPU attends no faster in 16 bits.
    kv_dtype = torch.float32 if device.type == "cpu" else dtype
    token_bytes = bytes_per_token(config, kv_dtype)
    affordable = int(free_memory(device) * KV_SHARE) // token_bytes
    kv_tokens = settings.kv_tokens or min(affordable, settings.max_batch * config.context)
    _check_room(kv_tokens * token_bytes, device, "the KV pool", "fewer kv_tokens")
    runner = Runner(model, KVPool(config, kv_tokens, device, kv_dtype))
    return Engine(runner, Scheduler(kv_tokens, settings.max_batch, STEP_TOKENS[device.type]), dtype)


def _pick_dtype(asked: str | torch.dtype, stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Activations never go to float16, where real models overflow. Only FBGEMM can hold weights so."""
    name = str(asked).removeprefix("torch.")
    require_known(name, ["auto", *DTYPES], "dtype")
    holds_float16 = device.type == "cpu" and has_fbgemm()
    if name != "auto":
        require(name != "float16" or holds_float16, f"float16 overflows on {device}; use bfloat16 or float32")
        return DTYPES[name]
    return (
        stored if stored == torch.bfloat16 or (stored == torch.float16 and holds_float16) else torch.float32
    )


def _check_room(needed: int, device: torch.device, what: str, remedy: str) -> None:
    free = free_memory(device)
    require(
        needed <= free,
        f"{what} needs {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB free; use {remedy}",
    )

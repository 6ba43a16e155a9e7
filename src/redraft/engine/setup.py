"""An engine's settings, and putting one together."""

from dataclasses import dataclass

import torch

from redraft.devices import pick_device
from redraft.engine.engine import Engine
from redraft.engine.loading import Blueprint
from redraft.engine.parallel import ParallelRunner
from redraft.engine.prefixes import PrefixCache
from redraft.engine.scheduler import Scheduler
from redraft.errors import require
from redraft.kernels.cpu import has_fbgemm
from redraft.kernels.quantization import Mode
from redraft.models.checkpoint import Checkpoint
from redraft.models.weights import Weights
from redraft.settings import check_range, check_types, require_known

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHED_PREFIXES = 64
STEP_TOKENS = {"cuda": 8192, "cpu": 2048, "mps": 2048}


@dataclass(frozen=True)
class EngineSettings:
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    quantize: Mode | None = None
    tensor_parallel: int = 1
    kv_tokens: int | None = None
    max_batch: int = 64
    prefix_cache: bool = True
    fused: bool = True  # False keeps a GPU on plain PyTorch

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "tensor_parallel kv_tokens max_batch", 1)


def build_engine(checkpoint: Checkpoint, weights: Weights, settings: EngineSettings) -> Engine:
    config, device, mode = checkpoint.config, pick_device(settings.device), settings.quantize
    dtype = _pick_dtype(settings.dtype, weights.dtype, device)
    require(
        mode != "fp8" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)),
        f"fp8 needs an Ada, Hopper or later GPU, which {device} is not; use int8",
    )
    blueprint = Blueprint(
        config, checkpoint.family.names, weights, device, dtype, mode,
        settings.kv_tokens, settings.max_batch, settings.fused,
    )  # fmt: skip
    ranks = settings.tensor_parallel
    runner = ParallelRunner(blueprint, ranks) if ranks > 1 else blueprint.load(blueprint.pool_size())
    shares = settings.prefix_cache and config.attention == "block_causal"
    prefixes = PrefixCache(CACHED_PREFIXES if shares else 0, runner.kv_tokens // 2)
    scheduler = Scheduler(
        runner.kv_tokens, settings.max_batch, STEP_TOKENS[device.type], prefixes, runner.copy_slots
    )
    return Engine(runner, scheduler, dtype)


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

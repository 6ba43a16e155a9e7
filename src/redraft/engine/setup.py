"""Chooses a precision and budgets memory, then puts an engine together."""

from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import nn

from redraft.devices import has_fast_bfloat16, pick_device, usable_memory
from redraft.engine.engine import Engine
from redraft.engine.kv import KVPool, bytes_per_token
from redraft.engine.prefixes import PrefixCache
from redraft.engine.runner import Runner
from redraft.engine.scheduler import Scheduler
from redraft.engine.warmup import fastest_runner
from redraft.errors import RedraftError, require
from redraft.kernels.cpu import has_fbgemm
from redraft.kernels.quantization import BITS, Mode
from redraft.models.checkpoint import Checkpoint
from redraft.models.config import ModelConfig
from redraft.models.layers import ExpertLinear, Linear, Router
from redraft.models.loader import build_empty, load_model
from redraft.models.packed import pack_for_cpu
from redraft.models.quantized import QuantizedLinear, mode_at
from redraft.models.skew import SkewedRouter
from redraft.models.weights import RandomWeights, Weights
from redraft.settings import check_range, check_types, require_known

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KV_SHARE = 0.6  # of the memory that the weights leave; activations need the rest
CACHED_PREFIXES = 64
STEP_TOKENS = {"cuda": 8192, "cpu": 2048, "mps": 2048}


@dataclass(frozen=True)
class EngineSettings:
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    quantize: Mode | None = None
    kv_tokens: int | None = None
    max_batch: int = 64
    prefix_cache: bool = True
    fused: bool = True  # False keeps a GPU on plain PyTorch

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "kv_tokens max_batch", 1)


def build_engine(checkpoint: Checkpoint, weights: Weights, settings: EngineSettings) -> Engine:
    config, device, mode = checkpoint.config, pick_device(settings.device), settings.quantize
    dtype = _pick_dtype(settings.dtype, weights.dtype, device)
    require(
        mode != "fp8" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)),
        f"fp8 needs an Ada, Hopper or later GPU, which {device} is not; use int8",
    )
    # A CPU attends no faster in 16 bits.
    activations = torch.float32 if device.type == "cpu" else dtype
    room = int(_room_beside_weights(config, dtype, mode, device)) // bytes_per_token(config, activations)
    kv_tokens = settings.kv_tokens or min(int(room * KV_SHARE), settings.max_batch * config.context)
    require(0 < kv_tokens <= room, f"{device} has room for the KV of {room} tokens; use fewer kv_tokens")

    def finish(path: str, module: nn.Module) -> nn.Module:
        if isinstance(module, Router) and isinstance(weights, RandomWeights):
            return SkewedRouter(module, path)
        if not isinstance(module, Linear | ExpertLinear):
            return module
        own_mode = mode and mode_at(path, mode)
        packed = pack_for_cpu(module, own_mode) if device.type == "cpu" else module
        return QuantizedLinear(module, own_mode, activations) if own_mode and packed is module else packed

    model = load_model(config, checkpoint.family.names, weights, device, dtype, finish).requires_grad_(False)
    runner = Runner(model, KVPool(config, kv_tokens, device, activations))
    if settings.fused and device.type == "cuda" and has_fast_bfloat16(device) and find_spec("triton"):
        runner = fastest_runner(runner)
    shares = settings.prefix_cache and config.attention == "block_causal"
    prefixes = PrefixCache(CACHED_PREFIXES if shares else 0, kv_tokens // 2)
    scheduler = Scheduler(kv_tokens, settings.max_batch, STEP_TOKENS[device.type], prefixes, runner.pool.copy)
    return Engine(runner, scheduler, dtype)


def weight_bytes(config: ModelConfig, dtype: torch.dtype, mode: Mode | None) -> float:
    model, total = build_empty(config), 0.0
    for name, parameter in model.named_parameters(remove_duplicate=not mode):
        path = name.rpartition(".")[0]
        quantized = isinstance(model.get_submodule(path), Linear | ExpertLinear)
        total += parameter.numel() * (BITS[mode_at(path, mode)] / 8 if mode and quantized else dtype.itemsize)
    return total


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


def _room_beside_weights(
    config: ModelConfig, dtype: torch.dtype, mode: Mode | None, device: torch.device
) -> float:
    needed, free = weight_bytes(config, dtype, mode), usable_memory(device)
    if needed > free:
        smaller: tuple[Mode, ...] = ("int8", "int4")
        fitting = next((each for each in smaller if weight_bytes(config, dtype, each) < 0.9 * free), None)
        remedy = (
            f"try quantize={fitting}" if fitting else "no quantize mode would fit, so use a smaller model"
        )
        raise RedraftError(
            f"the model needs {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB; {remedy}"
        )
    return free - needed

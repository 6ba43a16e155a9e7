"""An engine's settings, and putting one together."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.drafter import choose_drafter
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import StoredWeights, Weights
from redraft.distributed.tensor_parallel import TensorParallelRunner
from redraft.engine.engine import Engine
from redraft.engine.scheduler import Scheduler
from redraft.errors import RedraftError, require
from redraft.kernels.quantization import Mode
from redraft.quantization import choose_method
from redraft.runner.model_runner import ModelRunner
from redraft.runner.runner_config import RunnerConfig
from redraft.utils.devices import has_cpu_kernels, pick_device
from redraft.utils.settings import check_range, check_types, require_known

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHED_PREFIXES = 64
STEP_TOKENS = {"cuda": 8192, "cpu": 2048, "mps": 2048}


@dataclass(frozen=True)
class EngineSettings:
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    quantize: Mode | None = None
    drafter: str | Path | None = "auto"  # the packaged one, where it fits the weights
    tensor_parallel: int = 1
    kv_tokens: int | None = None
    max_batch: int = 64
    prefix_cache: bool = True
    fused: bool = True  # False keeps to plain PyTorch

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "tensor_parallel kv_tokens max_batch", 1)


def build_engine(
    checkpoint: Checkpoint, settings: EngineSettings, weights: Weights | None = None
) -> tuple[Engine, RunnerConfig]:
    """Whatever can be refused without the checkpoint's weights is, before they are downloaded."""
    config, device = checkpoint.config, pick_device(settings.device)
    method, ranks = choose_method(checkpoint.stored_as, settings.quantize), settings.tensor_parallel
    if unmet := method.unmet_need(device):
        raise RedraftError(unmet)
    require(
        ranks == 1 or settings.drafter in ("auto", "none", None),
        "a drafter needs the whole model on one device; leave drafter or tensor_parallel unset",
    )
    Shard(0, ranks).check(config)

    def plan(stored: torch.dtype) -> RunnerConfig:
        dtype = _pick_dtype(settings.dtype, stored, device, settings.fused)
        return RunnerConfig(
            config,
            checkpoint.family.names,
            device,
            dtype,
            method,
            settings.kv_tokens,
            settings.max_batch,
            settings.fused,
        )

    if not checkpoint.downloaded:
        replace(plan(checkpoint.declared_dtype), shard=Shard(0, ranks)).pool_size()
    stored_drafter = choose_drafter(settings.drafter if ranks == 1 else None, checkpoint)
    weights = weights or StoredWeights(checkpoint.with_weights().folder, method.prequantized)
    runner_config, drafter = plan(weights.dtype), None
    runner: ModelRunner | TensorParallelRunner
    if ranks > 1:
        runner = TensorParallelRunner(runner_config, weights, ranks)
    else:
        runner = runner_config.load(weights, runner_config.pool_size())
        if stored_drafter:
            drafter = runner_config.load_drafter(stored_drafter.load(checkpoint), weights, runner)
            drafter.digest = stored_drafter.digest
    shares = settings.prefix_cache and config.attention == "block_causal"
    scheduler = Scheduler(
        runner.kv_tokens,
        settings.max_batch,
        STEP_TOKENS[device.type],
        CACHED_PREFIXES * shares,
        runner.copy_slots,
    )
    return Engine(runner, scheduler, drafter), runner_config


def _pick_dtype(
    asked: str | torch.dtype, stored: torch.dtype, device: torch.device, fused: bool
) -> torch.dtype:
    """Activations never go to float16, where real models overflow. CPU kernels can hold weights so."""
    name = str(asked).removeprefix("torch.")
    require_known(name, ["auto", *DTYPES], "dtype")
    holds_float16 = fused and has_cpu_kernels(device)
    if name != "auto":
        require(name != "float16" or holds_float16, f"float16 overflows on {device}; use bfloat16 or float32")
        return DTYPES[name]
    return (
        stored if stored == torch.bfloat16 or (stored == torch.float16 and holds_float16) else torch.float32
    )

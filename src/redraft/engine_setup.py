"""An engine's settings, and putting one together."""

import gc
import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from redraft import DEFAULT_MODEL
from redraft.checkpoint.adapter import Adapter
from redraft.checkpoint.checkpoint import Checkpoint, describe_checkpoint
from redraft.checkpoint.draft_adapter import (
    choose_draft_adapter,
    is_draft_adapter,
    takes_draft_adapter,
    with_draft_adapter,
)
from redraft.checkpoint.drafter import choose_drafter
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.quantized_weights import QuantizedWeights, open_weights
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import RandomWeights, StoredWeights, Weights
from redraft.distributed.tensor_parallel import TensorParallelRunner
from redraft.engine.engine import Engine
from redraft.engine.scheduler import Scheduler
from redraft.errors import RedraftError, one_line, require
from redraft.kernels.quantization import Mode
from redraft.quantization import choose_method
from redraft.runner.calibration import Text, own_texts
from redraft.runner.calibration_cache import calibrated_weights, calibrates_by_default
from redraft.runner.model_runner import ModelRunner
from redraft.runner.runner_config import RunnerConfig
from redraft.utils.devices import has_cpu_kernels, pick_device
from redraft.utils.settings import build, check_range, check_types, require_known

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHED_PREFIXES = 64
STEP_TOKENS = {"cuda": 8192, "cpu": 2048, "mps": 2048}


@dataclass(frozen=True)
class EngineSettings:
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    quantize: Mode | None = None
    calibrate: bool | None = None  # int4, on the model's own text. By default, only small models are
    adapter: str | Path | None = None  # a PEFT LoRA
    drafter: str | Path | None = "auto"  # the checkpoint's draft adapter, or the packaged drafter if it fits
    tensor_parallel: int = 1
    kv_tokens: int | None = None
    max_batch: int = 64
    prefix_cache: bool = True
    fused: bool = True  # False keeps to plain PyTorch

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "tensor_parallel kv_tokens max_batch", 1)
        require(
            self.calibrate is None or self.quantize == "int4",
            "only int4 is calibrated; leave calibrate unset",
        )


def describe(model: str | Path = DEFAULT_MODEL, **settings: Any) -> tuple[Checkpoint, EngineSettings]:
    """What `LLM` would load, given the same arguments. It needs no weights."""
    own = {key: settings.pop(key, None) for key in ("revision", "block_size", "attention", "grid")}
    engine_settings = build(EngineSettings, settings, "setting")
    return describe_checkpoint(model, **own), engine_settings


def plan_runner(checkpoint: Checkpoint, settings: EngineSettings) -> RunnerConfig:
    """Whatever can be refused without the checkpoint's weights is, before they are downloaded."""
    config, names, device = checkpoint.config, checkpoint.family.names, pick_device(settings.device)
    adapter, draft_adapter = _open_adapters(checkpoint, settings)
    method = choose_method(checkpoint.stored_as, settings.quantize, adapter is not None)
    shard = Shard(0, settings.tensor_parallel)
    require(
        not (settings.calibrate and checkpoint.stored_as.prequantized),
        "calibration needs the unquantised checkpoint; leave calibrate unset",
    )
    if unmet := method.unmet_need(device):
        raise RedraftError(unmet)
    require(
        shard.ranks == 1 or draft_adapter or settings.drafter in ("auto", "none", None),
        "a drafter needs the whole model on one device; leave drafter or tensor_parallel unset",
    )
    shard.check(config)
    planned = RunnerConfig(
        with_draft_adapter(checkpoint, draft_adapter) if draft_adapter else config,
        names,
        device,
        _pick_dtype(settings, checkpoint, checkpoint.declared_dtype, device),
        method,
        settings.kv_tokens,
        settings.max_batch,
        settings.fused,
        adapter=adapter,
        draft_adapter=draft_adapter,
    )
    if not checkpoint.downloaded:
        replace(planned, shard=shard).pool_size()
        planned.adapted(RandomWeights(published_shapes(config, names), planned.dtype))
    return planned


def prepare_loading(
    checkpoint: Checkpoint, settings: EngineSettings, planned: RunnerConfig, weights: Weights | None = None
) -> tuple[RunnerConfig, Weights]:
    """Downloads and opens the weights, unless they are given, and settles the dtype by them."""
    weights = weights or open_weights(checkpoint, planned.device)
    return replace(planned, dtype=_pick_dtype(settings, checkpoint, weights.dtype, planned.device)), weights


def build_engine(
    checkpoint: Checkpoint, settings: EngineSettings, weights: Weights | None = None
) -> tuple[Engine, RunnerConfig]:
    planned, ranks = plan_runner(checkpoint, settings), settings.tensor_parallel
    drafts_apart = ranks == 1 and not takes_draft_adapter(checkpoint)
    stored_drafter = choose_drafter(settings.drafter if drafts_apart else None, checkpoint)
    runner_config, weights = prepare_loading(checkpoint, settings, planned, weights)
    if calibrated := _calibrated(checkpoint, settings, runner_config, weights):
        runner_config, weights = replace(runner_config, calibrated=calibrated.files.folder), calibrated
    runner: ModelRunner | TensorParallelRunner
    drafter = None
    if ranks > 1:
        runner = TensorParallelRunner(runner_config, weights, ranks)
    else:
        # The drafter passes through float32, so it goes first, while memory is still empty.
        loaded = stored_drafter and runner_config.load_drafter(stored_drafter.load(checkpoint))
        runner = runner_config.load(weights, runner_config.pool_size(weights))
        drafter = runner_config.draft_runner(loaded, weights, runner) if loaded else None
    shares = settings.prefix_cache and checkpoint.config.attention == "block_causal"
    scheduler = Scheduler(
        runner.kv_tokens,
        settings.max_batch,
        STEP_TOKENS[planned.device.type],
        CACHED_PREFIXES * shares,
        runner.copy_slots,
    )
    return Engine(runner, scheduler, drafter), replace(runner_config, drafter=stored_drafter)


def calibration_texts(checkpoint: Checkpoint, settings: EngineSettings) -> list[Text]:
    """Written by the model in plain int4, which fits wherever the result will."""
    engine, _ = build_engine(checkpoint, replace(settings, calibrate=False, kv_tokens=None))
    try:
        return own_texts(checkpoint, engine)
    finally:
        engine.close()
        gc.collect()


def _calibrated(
    checkpoint: Checkpoint, settings: EngineSettings, runner_config: RunnerConfig, weights: Weights
) -> QuantizedWeights | None:
    if settings.quantize != "int4" or settings.calibrate is False:
        return None
    trained = isinstance(weights, StoredWeights)
    require(trained or not settings.calibrate, "random weights write no text; leave calibrate unset")
    if not settings.calibrate and not (trained and calibrates_by_default(weights)):
        return None
    try:
        return calibrated_weights(
            checkpoint, runner_config, weights, partial(calibration_texts, checkpoint, settings)
        )
    except OSError as error:
        if settings.calibrate:
            raise
        log.warning("int4 is not calibrated, since the result cannot be kept (%s)", one_line(error))
        return None


def _open_adapters(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[Adapter | None, Adapter | None]:
    """The one to merge, and the one for drafts."""
    merged, drafter = settings.adapter, settings.drafter
    if merged is not None and is_draft_adapter(merged, checkpoint):
        require(drafter in ("auto", merged), f"{merged} is a draft adapter, so leave drafter unset")
        merged, drafter = None, merged
    return (
        None if merged is None else Adapter.open(merged),
        choose_draft_adapter(drafter, checkpoint) if takes_draft_adapter(checkpoint) else None,
    )


def _pick_dtype(
    settings: EngineSettings, checkpoint: Checkpoint, stored: torch.dtype, device: torch.device
) -> torch.dtype:
    """Activations never go to float16, where real models overflow. CPU kernels can hold weights so."""
    name = str(settings.dtype).removeprefix("torch.")
    require_known(name, ["auto", *DTYPES], "dtype")
    holds_float16 = settings.fused and has_cpu_kernels(device)
    if name != "auto":
        require(name != "float16" or holds_float16, f"float16 overflows on {device}; use bfloat16 or float32")
        return DTYPES[name]
    if stored == torch.float16 and checkpoint.stored_as.prequantized and device.type == "cuda":
        return torch.bfloat16  # float32 would give up the tensor cores, for less than quantising has lost
    return (
        stored if stored == torch.bfloat16 or (stored == torch.float16 and holds_float16) else torch.float32
    )

"""Times the engine through the public API, prefill and host work included."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from redraft.llm import LLM
from redraft.models.layers import Router
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import pack_text
from redraft.utils.devices import peak_memory
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    max_tokens: int
    batch: int
    repeats: int

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "prompt_tokens max_tokens batch repeats", 1)


def time_workload(llm: LLM, workload: Workload, **options: Any) -> dict[str, Any]:
    """The median of several runs on random prompts. The first run is reported apart: it builds kernels."""
    rng = np.random.default_rng(0)
    seconds = []
    for _ in range(workload.repeats + 1):
        prompts = rng.integers(llm.config.vocab_size, size=(workload.batch, workload.prompt_tokens)).tolist()
        start = time.perf_counter()
        results = llm.generate(prompts, max_tokens=workload.max_tokens, ignore_eos=True, **options)
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[1:])
    tokens, forwards = sum(len(r.token_ids) for r in results), sum(r.forwards for r in results)
    return {
        "first_run_seconds": seconds[0],
        "seconds": median,
        "forwards_per_request": forwards / workload.batch,
        "ms_per_forward": 1000 * median * workload.batch / forwards,
        "tokens_per_forward": tokens / forwards,
        "tokens_per_second": tokens / median,
        "peak_memory_gb": llm.engine.runner.apply(_peak_memory) / 1e9,
    }


def experts_touched(llm: LLM, positions: int = 32) -> float | None:
    """How many experts a layer reads for one block, on average. None for a dense model."""
    return llm.engine.runner.apply(partial(_experts_touched, length=positions)) if llm.config.moe else None


def _experts_touched(runner: ModelRunner, length: int) -> float:
    config, counts = runner.model.config, []
    ids = np.random.default_rng(0).integers(config.vocab_size, size=length).tolist()
    with ExitStack() as hooks:
        for router in (module for module in runner.model.modules() if isinstance(module, Router)):
            hooks.enter_context(
                router.register_forward_hook(lambda _, __, out: counts.append(len(out[1].unique())))
            )
        runner.logits(pack_text(ids, config))
    return statistics.fmean(counts)


def _peak_memory(runner: ModelRunner) -> int:
    return peak_memory(runner.device)

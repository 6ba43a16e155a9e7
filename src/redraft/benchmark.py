"""Times the engine through the public API, prefill and host work included."""

import platform
import resource
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from redraft import __version__
from redraft.llm import LLM
from redraft.models.layers import Router
from redraft.settings import check_range, check_types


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
        "peak_memory_gb": peak_memory(llm.device) / 1e9,
    }


def experts_touched(llm: LLM, positions: int = 32) -> float | None:
    """How many experts a layer reads for one block, on average. None for a dense model."""
    counts = []
    routers = [module for module in llm.engine.runner.model.modules() if isinstance(module, Router)]
    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(
                router.register_forward_hook(lambda _, __, out: counts.append(len(out[1].unique())))
            )
        if routers:
            llm.logits(np.random.default_rng(0).integers(llm.config.vocab_size, size=positions).tolist())
    return statistics.fmean(counts) if counts else None


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began. On a CPU it includes Python and torch themselves."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} {device.type}, {instructions}, {torch.get_num_threads()} threads"
    return {
        "hardware": hardware,
        "versions": f"redraft {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
    }

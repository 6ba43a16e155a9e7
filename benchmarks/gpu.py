"""Everything to do with a GPU in one command: python benchmarks/gpu.py [checks] [moe] [dense] [new]

Runs from a source tree with the core dependencies alone. Prints each line as soon as it is known.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch

from redraft import LLM, RedraftError
from redraft.bench.workload import Workload, experts_touched, time_workload
from redraft.errors import require
from redraft.runner.model_runner import ModelRunner
from redraft.utils.devices import describe_machine

BANDWIDTH = {"H100": 3.0e12, "H200": 4.3e12}  # bytes a second that can be reached
ROOT = Path(__file__).parents[1]
SECONDS = 540  # after which no case is begun, so that a run ends within ten minutes
# (shape, quantize) -> GB of weights that a steady step reads, as launches.py counts them
CASES = {
    "moe": {
        ("llada2-mini", None): 11.3,
        ("llada2-mini", "int8"): 5.7,
        ("llada2-mini", "int4"): 3.5,
        ("llada2-mini", "fp8"): 5.7,
    },
    "dense": {("llada-8b", None): 15.0},
    "new": {("diffusiongemma-26b", None): 50.1, ("nemotron-8b", None): 15.9, ("fast-dllm-v2-7b", None): 14.1},
}
# (prompt, output, steps a block). The first two are the requests that DMax and RDD were timed on.
REQUESTS = {"moe": (96, 320, 6), "dense": (1024, 256, 8), "new": (256, 256, 8)}


def all_checks():
    # This file has the name of the tests' folder, and would be imported in its place.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    from gpu import engine_checks, kernel_checks, product_checks, training_checks

    return engine_checks.CHECKS | training_checks.CHECKS | product_checks.CHECKS | kernel_checks.CHECKS


def failure_of(name):
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        all_checks()[name]()
    except Exception:
        return f"FAILED {name}\n{traceback.format_exc(limit=-2)}"
    return None


def run_checks(names):
    """In several processes, since nearly all of their time goes into compiling."""
    workers, failed = min(os.cpu_count(), 8), 0
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for failure in filter(None, pool.map(failure_of, names, chunksize=4)):
            failed += 1
            print(failure, flush=True)
    print(f"{len(names) - failed} passed, {failed} failed", flush=True)
    return failed


def compile_meanwhile():
    """Puts the full-size kernels in Triton's cache on disk."""
    capability = "{}{}".format(*torch.cuda.get_device_capability())
    command = [sys.executable, ROOT / "tests" / "gpu" / "compile_ahead.py", capability]
    return subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": str(ROOT / "src")}, stdout=subprocess.DEVNULL
    )


def timed(llm, prompt, output, steps, batch=1):
    """Random weights clear no threshold, so the number of steps is fixed."""
    decoder = f"{'entropy_bound' if llm.config.uniform_noise else 'vanilla'}:steps={steps}"
    decoder += ",confidence_threshold=0" * llm.config.uniform_noise
    return time_workload(llm, Workload(prompt, output, batch, repeats=3), decoder=decoder)


def steady_ms(llm, prompt):
    """What one more step of a block adds to a request."""
    few, many = (timed(llm, prompt, max(llm.config.block_size, 64), steps) for steps in (2, 16))
    return (
        1000
        * (many["seconds"] - few["seconds"])
        / (many["forwards_per_request"] - few["forwards_per_request"])
    )


def measure(llm, request):
    whole = timed(llm, *request)
    figures = {
        "steady ms": steady_ms(llm, request[0]),
        "whole request ms/forward": whole["ms_per_forward"],
        "first run s": whole["first_run_seconds"],
        "experts a block": experts_touched(llm),
    }
    if llm.config.moe:
        batch = 1024 // llm.config.block_size
        together = timed(llm, *request, batch)
        figures[f"batch {batch} ms/forward"] = together["ms_per_forward"]
        figures[f"batch {batch} / batch 1"] = together["tokens_per_second"] / whole["tokens_per_second"]
    if not llm.quantize:
        llm.engine.runner = ModelRunner(llm.engine.runner.model, llm.engine.runner.pool)
        figures["plain steady ms"] = steady_ms(llm, request[0])
        figures["plain whole request ms/forward"] = timed(llm, *request)["ms_per_forward"]
    return figures


def run_case(shape, mode, request, gigabytes):
    card = next((card for card in BANDWIDTH if card in torch.cuda.get_device_name()), None)
    start = time.perf_counter()
    llm = LLM(f"random:{shape}", quantize=mode, kv_tokens=16_384)
    title = f"{shape} {mode or 'bfloat16'} on {llm.engine.runner.name}"
    figures = {"start-up s": time.perf_counter() - start, **measure(llm, request)}
    figures["floor ms"] = card and gigabytes * 1e12 / BANDWIDTH[card]
    print(
        title, *(f"  {name}: {value:.2f}" for name, value in figures.items() if value), sep="\n", flush=True
    )


def main(parts):
    if unknown := set(parts) - {"checks", *CASES}:
        return f"unknown part {unknown.pop()}; use any of checks {' '.join(CASES)}"
    if not torch.cuda.is_available():
        return "there is no CUDA device here; `make test` checks the kernels without one"
    print(*describe_machine(torch.device("cuda")).values(), flush=True)
    start, failed = time.perf_counter(), 0
    if "checks" in parts:
        with compile_meanwhile() as compiler:
            failed = run_checks(list(all_checks()))
            compiler.terminate()  # what is left is compiled when it is needed
    for part in filter(parts.__contains__, CASES):
        for (shape, mode), gigabytes in CASES[part].items():
            try:
                require(time.perf_counter() - start < SECONDS, f"time is up; run the part {part} alone")
                run_case(shape, mode, REQUESTS[part], gigabytes)
            except RedraftError as refusal:
                print(f"{shape} {mode or 'bfloat16'} skipped: {refusal}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    print(f"{time.perf_counter() - start:.0f} s in all")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["checks", *CASES]))

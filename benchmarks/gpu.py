"""Everything to do with a GPU in one command: python benchmarks/gpu.py [checks] [moe] [dense]

Runs from a source tree with the core dependencies alone. Prints each line as soon as it is known.
"""

import gc
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch

from redraft import LLM, RedraftError
from redraft.bench.workload import Workload, experts_touched, time_workload
from redraft.runner.model_runner import ModelRunner
from redraft.utils.devices import describe_machine

BANDWIDTH = {"H100": 3.0e12, "H200": 4.3e12}  # bytes a second that can be reached
# (shape, quantize) -> GB read by a steady step, and its target in ms for each card
CASES = {
    "moe": {
        ("llada2-mini", None): (11.3, {"H100": 4.7, "H200": 3.3}),
        ("llada2-mini", "int8"): (6.3, {"H100": 2.8, "H200": 2.1}),
        ("llada2-mini", "fp8"): (6.3, {"H100": 2.8, "H200": 2.1}),
        ("llada2-mini", "int4"): (3.9, {"H100": 2.1, "H200": 1.6}),
    },
    "dense": {("llada-8b", None): (15.0, {"H100": 6.3})},
}
# The requests that DMax and RDD were timed on: (prompt, output, steps a block)
REQUESTS = {"moe": (96, 320, 6), "dense": (1024, 256, 8)}


def run_checks():
    from gpu import engine_checks, kernel_checks, training_checks

    torch.backends.cuda.matmul.allow_tf32 = False
    checks, failed = kernel_checks.CHECKS | engine_checks.CHECKS | training_checks.CHECKS, 0
    for name, check in checks.items():
        try:
            check()
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc(limit=-2)}", flush=True)
    print(f"{len(checks) - failed} passed, {failed} failed", flush=True)
    return failed


def timed(llm, prompt, output, steps, batch=1):
    return time_workload(llm, Workload(prompt, output, batch, repeats=3), decoder=f"vanilla:steps={steps}")


def steady_ms(llm, prompt):
    """What one more 32-token step adds to a request."""
    few, many = timed(llm, prompt, 64, 2), timed(llm, prompt, 64, 16)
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
        figures["batch 32 / batch 1"] = (
            timed(llm, *request, 32)["tokens_per_second"] / whole["tokens_per_second"]
        )
    if not llm.quantize:
        llm.engine.runner = ModelRunner(llm.engine.runner.model, llm.engine.runner.pool)
        figures["plain steady ms"] = steady_ms(llm, request[0])
        figures["plain whole request ms/forward"] = timed(llm, *request)["ms_per_forward"]
    return figures


def run_case(shape, mode, request, gigabytes, targets):
    card = next((card for card in BANDWIDTH if card in torch.cuda.get_device_name()), None)
    start = time.perf_counter()
    llm = LLM(f"random:{shape}", quantize=mode, kv_tokens=32_768)
    title = f"{shape} {mode or 'bfloat16'} on {llm.engine.runner.name}"
    figures = {
        "start-up s": time.perf_counter() - start,
        **measure(llm, request),
        "target ms": targets.get(card),
    }
    figures["floor ms"] = card and gigabytes * 1e12 / BANDWIDTH[card]
    print(
        title, *(f"  {name}: {value:.2f}" for name, value in figures.items() if value), sep="\n", flush=True
    )


def main(parts):
    if unknown := set(parts) - {"checks", *CASES}:
        return f"unknown part {unknown.pop()}; use checks, {' or '.join(CASES)}"
    if not torch.cuda.is_available():
        return "there is no CUDA device here; `make test` checks the kernels without one"
    print(*describe_machine(torch.device("cuda")).values(), flush=True)
    failed = run_checks() if "checks" in parts else 0
    for part in filter(parts.__contains__, CASES):
        for (shape, mode), expected in CASES[part].items():
            try:
                run_case(shape, mode, REQUESTS[part], *expected)
            except RedraftError as refusal:
                print(f"{shape} {mode or 'bfloat16'} skipped: {refusal}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["checks", *CASES]))

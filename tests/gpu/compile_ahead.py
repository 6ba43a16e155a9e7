"""Compiles every kernel that real shapes launch, for a card that is not here: compile_ahead.py 80|90

Prints one JSON line a kernel. The step runs on meta tensors, and each launch stops after compiling.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from redraft.checkpoint.model_loader import build_empty
from redraft.checkpoint.shapes import DREAM_7B, LLADA2_MINI, LLADA_8B
from redraft.models.families import FAMILIES
from redraft.models.layers import Embedding, Projection
from redraft.quantization import methods
from redraft.runner.buckets import Bucket, StepBuffers
from redraft.runner.kv_cache import KVPool
from redraft.runner.triton_runner import TritonRunner

META = torch.device("meta")
BUCKETS = [Bucket(32, 32, 2), Bucket(128, 32, 8), Bucket(1024, 1024, 64)]
# Gemma 3 1B, cut to one layer of each type.
GEMMA = FAMILIES["gemma3_text"].configure({
    "vocab_size": 262_144, "hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
    "num_key_value_heads": 1, "sliding_window": 512, "num_hidden_layers": 2, "sliding_window_pattern": 2,
})  # fmt: skip


def compile_instead_of_launching(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **settings):
        kernel = run(function, *args, grid=grid, warmup=True, **settings)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def step_through(config, mode):
    model = build_empty(
        replace(config, layers=2, custom_layers=config.custom_layers[:2], mask_id=5)
    ).requires_grad_(False)
    model.frequencies = model.frequencies.to(META)
    for path, module in list(model.named_modules()):
        if isinstance(module, Embedding | Projection):
            module.bfloat16()
        if mode and isinstance(module, Projection):
            model.set_submodule(path, methods()[mode].at(path).load(module, torch.bfloat16))
    runner = TritonRunner(model, KVPool(model.config, 4096, META, torch.bfloat16))
    for bucket in BUCKETS:
        runner.forward(StepBuffers(bucket, META, 0, torch.bfloat16))


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    constants = [str(value) for value in kernel.src.constants.values()]
    return {
        "kernel": kernel.name, "constants": constants, "registers": registers, "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
    }  # fmt: skip


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_instead_of_launching(capability)
    for mode in [None, "int8", "int4"] + ["fp8"] * (capability >= 89):
        step_through(LLADA2_MINI, mode)
        step_through(LLADA_8B, mode)
    step_through(DREAM_7B, None)
    step_through(GEMMA, None)
    step_through(LLADA_8B.with_layers(lambda _, spec: replace(spec, window=4096)), None)
    for kernel in kernels.values():
        print(json.dumps(resources(kernel)))

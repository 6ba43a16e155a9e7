"""Compiles every kernel that real shapes launch, for a card that is not here: compile_ahead.py 80|90

Prints one JSON line a kernel. The step runs on meta tensors, and each launch stops after compiling.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np
import torch
import triton

from gpu.meta_step import MetaLinear, meta_runner, pretend_card, quantized_as, step_of
from redraft.checkpoint.shapes import DREAM_7B, LLADA2_MINI, LLADA_8B, SHAPES
from redraft.kernels.quantization import Quantized
from redraft.models.config import DraftAdapter
from redraft.models.families import FAMILIES

# (requests, positions fed, rows scored, keys), each request's
STEPS = [(1, 32, 32, 512), (32, 32, 32, 512), (1, 128, 32, 128)]
CANVAS = (1, 256, 256, 512)
# Gemma 3 1B, cut to one layer of each type.
GEMMA = FAMILIES["gemma3_text"].configure({
    "vocab_size": 262_144, "hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
    "num_key_value_heads": 1, "sliding_window": 512, "num_hidden_layers": 2, "sliding_window_pattern": 2,
})  # fmt: skip


def compile_instead_of_launching(capability):
    pretend_card(capability)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **settings):
        kernel = run(function, *args, grid=grid, warmup=True, **settings)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def step_through(config, encode=None, steps=STEPS):
    """Through the first layer and the last, which between them are of every kind."""
    ends = config.layer_specs[0], config.layer_specs[-1]
    runner = meta_runner(replace(config, layers=2, custom_layers=ends), encode)
    for sizes in steps:
        step = step_of(*sizes)
        runner.forward(runner.stage(step._replace(adapted=np.ones(1) if config.draft_adapter else None)))


def stored_as(dtype, group, with_offsets=False, ordered=False):
    """As a pre-quantised checkpoint is, with its head and shared experts left alone."""

    def encode(path, module):
        if path == "head" or ".shared." in path:
            return module
        *rows, columns = module.weight.shape
        codes = module.weight.new_empty(*rows, columns // (2 if dtype == torch.uint8 else 1), dtype=dtype)
        scales = codes.new_empty(*rows, columns // group, dtype=torch.float32)
        encoded = MetaLinear(module, Quantized(codes, scales, scales if with_offsets else None))
        encoded.column_order = codes.new_empty(*rows[:-1], columns, dtype=torch.int32) if ordered else None
        return encoded

    return encode


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    constants = [str(getattr(value, "value", value)) for value in kernel.src.constants.values()]
    return {
        "kernel": kernel.name, "constants": constants, "registers": registers, "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
    }  # fmt: skip


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_instead_of_launching(capability)
    has_fp8, diffusion_gemma = capability >= 89, SHAPES["diffusiongemma-26b"][1]
    for mode in [None, "int8", "int4"] + ["fp8"] * has_fp8:
        for config in (LLADA2_MINI, LLADA_8B):
            step_through(config, quantized_as(mode))
    step_through(diffusion_gemma, None, [CANVAS, STEPS[0]])
    step_through(diffusion_gemma, quantized_as("int4"), [CANVAS])
    everywhere = replace(LLADA2_MINI.moe, layers=range(LLADA2_MINI.layers))
    formats = [(torch.uint8, 32, True, True), (torch.uint8, 128, True), (torch.int8, 16)]
    for stored in formats + [(torch.float8_e4m3fn, 128)] * has_fp8:
        step_through(replace(LLADA2_MINI, moe=everywhere), stored_as(*stored), STEPS[:2])
    with_capacity = replace(LLADA2_MINI.moe, groups=1, top_groups=1, routing_block=32, capacity=48)
    for config in (
        DREAM_7B,
        GEMMA,
        LLADA_8B.with_layers(lambda _, spec: replace(spec, window=4096)),
        replace(SHAPES["nemotron-8b"][1], draft_adapter=DraftAdapter(128, 4.0)),
        replace(LLADA2_MINI, moe=with_capacity),
    ):
        step_through(config, None, STEPS[:2])
    for kernel in kernels.values():
        print(json.dumps(resources(kernel)))

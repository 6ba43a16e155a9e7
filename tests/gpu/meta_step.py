"""A full-size step on meta tensors, which have shapes but no memory. Needs no card."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from redraft.checkpoint.model_loader import build_empty
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for
from redraft.kernels.quantization import quantize
from redraft.models.layers import Embedding, Projection
from redraft.quantization import methods
from redraft.runner.kv_cache import KVPool
from redraft.runner.packing import PackedStep
from redraft.runner.triton_runner import TritonRunner

META = torch.device("meta")


def pretend_card(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )


class MetaLinear(Projection):
    """As much of a quantised module as the kernels see."""

    quantized = True

    def __init__(self, module, weight, rotates=False):
        super().__init__()
        self.encoded, self.rotates = weight, rotates
        self.bias, self.float32_output = module.bias, module.float32_output

    @property
    def kernel_weight(self):
        return self.encoded


def quantized_as(mode):
    def encode(path, module):
        method = methods()[mode].at(path)
        return MetaLinear(module, quantize(module.weight, method.name), method.rotates)

    return mode and encode


def meta_runner(config, encode=None):
    """In bfloat16, but for the linear modules that `encode(path, module)` replaces."""
    model = build_empty(replace(config, mask_id=5)).requires_grad_(False)
    model.frequencies = model.frequencies.to(META)
    # As it multiplies on a card.
    model.head.forward = lambda x: torch.mm(x, model.head.weight.T, out_dtype=torch.float32)
    for path, module in list(model.named_modules()):
        if isinstance(module, Embedding | Projection):
            module.bfloat16()
        if encode and isinstance(module, Projection) and ".adapter_" not in path:
            model.set_submodule(path, encode(path, module))
    return TritonRunner(model, KVPool(model.config, 2**16, META, torch.bfloat16))


def step_of(requests, fed, scored, keys):
    """Each request is fed the last of its `keys` positions."""
    positions, count = np.arange(keys - fed, keys), requests * fed
    spans = [Span(keys - fed, keys, np.full(fed, keys), positions[-scored:])] * requests
    rows = np.arange(count).reshape(requests, fed)[:, -scored:].flatten()
    pages = [range(pages_for(keys))] * requests
    return PackedStep(spans, pages, np.zeros(count, int), np.ones(count), np.tile(positions, requests), rows)

"""The training ops that only a GPU has, against the ones that a CPU uses. Needs no pytest."""

from dataclasses import replace

import numpy as np
import torch

from gpu.kernel_checks import DEVICE, assert_near, randn
from redraft.checkpoint.shapes import LLADA2_MINI
from redraft.decoding.grid import BlockGrid
from redraft.models.layers import ExpertLinear
from redraft.training.attention import attention_for
from redraft.training.batch import Noised, collate


def with_gradients(function, inputs, device, dtype):
    inputs = [each.detach().to(device, dtype).requires_grad_() for each in inputs]
    output = function(*inputs)
    return [each.cpu() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))]


def assert_same_on_both(function, *inputs):
    ours = with_gradients(function, inputs, DEVICE, torch.bfloat16)
    for pair in zip(ours, with_gradients(function, inputs, "cpu", torch.float32), strict=True):
        assert_near(*pair, torch.bfloat16)


def sparse_attention(window=None):
    config = replace(LLADA2_MINI, heads=4, kv_heads=2).with_layers(
        lambda _, spec: replace(spec, window=window)
    )
    examples = [
        Noised(*[np.ones(length, int)] * 4, 0, BlockGrid(32, 0), BlockGrid(together, 0))
        for length, together in ((448, 32), (320, 96))
    ]
    key_ranges = collate(examples, config, DEVICE).key_ranges
    inputs = (randn(key_ranges[0].numel(), heads, 128, dtype=torch.bfloat16) for heads in (4, 2, 2))
    assert_same_on_both(
        lambda q, k, v: attention_for(key_ranges.to(q.device), config)(q, k, v, window), *inputs
    )


def grouped_experts():
    module, counts = ExpertLinear(4, 64, 32), torch.tensor([5, 0, 30, 2])
    assert_same_on_both(
        lambda x, weight: torch.func.functional_call(module, {"weight": weight}, (x, counts.to(x.device))),
        randn(37, 64, dtype=torch.bfloat16),
        randn(4, 32, 64, dtype=torch.bfloat16),
    )


CHECKS = {
    "training-sparse_attention": sparse_attention,
    "training-sliding_attention": lambda: sparse_attention(150),
    "training-grouped_experts": grouped_experts,
}

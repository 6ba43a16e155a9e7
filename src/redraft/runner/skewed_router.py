"""Routing for random weights that costs what a real model's does.

A real 32-token block touches about a third of LLaDA2.0-mini's experts (84 of 256; arXiv 2602.00879).
Uniform routing would touch 163, and random weights, to which all masks look alike, far fewer.
"""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.layers import Router

BLOCK = 32
BLOCKS = 64
TOUCHED_SHARE = 84 / 256


class SkewedRouter(Router):
    """Each run of 32 positions in a step, so each request of a batch, favours experts of its own."""

    def __init__(self, router: Router, name: str) -> None:
        super().__init__(router.weight.shape[1], router.config)
        self.load_state_dict(router.state_dict(), assign=True)
        self.weight.data *= 1e-4  # the product is still paid for, but decides nothing
        generator, experts = torch.Generator().manual_seed(zlib.crc32(name.encode())), self.config.experts
        shared = torch.randn(BLOCKS, 1, experts, generator=generator).to(self.weight.device)
        own = torch.randn(BLOCKS, BLOCK, experts, generator=generator).to(self.weight.device)
        low, high = 0.0, 1.0
        for _ in range(10):
            skew = (low + high) / 2
            touched = len(self.choose(torch.lerp(own[0], shared[0], skew))[1].unique())
            low, high = (skew, high) if touched > TOUCHED_SHARE * experts else (low, skew)
        self.table = torch.lerp(own, shared, high).flatten(0, 1)

    def logits(self, x: Tensor) -> Tensor:
        repeats = -(-len(x) // len(self.table))
        skew = self.table if repeats <= 1 else self.table.repeat(repeats, 1)
        return F.linear(x, self.weight, skew[: len(x)])

"""Weights in the model's dtype."""

from dataclasses import dataclass

import torch
from torch import nn

from redraft.models.layers import Projection
from redraft.quantization.method import LinearMethod
from redraft.quantization.packed import Packed


@dataclass(frozen=True)
class Unquantized(LinearMethod):
    name = "unquantised"

    def bits(self, dtype: torch.dtype) -> float:
        return 8 * dtype.itemsize

    def load(self, module: Projection, activations: torch.dtype) -> Projection:
        return module

    def pack(self, module: Projection) -> nn.Module:
        return Packed(module.weight, module.bias)


UNQUANTIZED = Unquantized()

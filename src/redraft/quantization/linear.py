"""The module that applies quantised weights, and what the formats that are made while loading share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.kernels.quantization import (
    KernelWeight,
    Mode,
    Quantized,
    hadamard_rotate,
    quantize_rows,
    row_slices,
)
from redraft.kernels.reference import by_expert
from redraft.models.layers import Projection
from redraft.quantization.method import LinearMethod
from redraft.quantization.packed import Packed


class QuantizedLinear(Projection):
    """Quantised weights, unquantised activations. `forward` is the reference for the Triton kernels."""

    quantized = True

    def __init__(
        self, module: Projection, encoded: Quantized, dtype: torch.dtype, rotates: bool = False
    ) -> None:
        super().__init__()
        self.encoded, self.dtype, self.rotates = encoded, dtype, rotates
        self.bias, self.float32_output = module.bias, module.float32_output

    @property
    def kernel_weight(self) -> KernelWeight:
        return self.encoded

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        if counts is None:
            return self._multiply(x, self.encoded)
        return by_expert(lambda rows, expert: self._multiply(rows, self.encoded.select(expert)), x, counts)

    def _multiply(self, x: Tensor, weight: Quantized) -> Tensor:
        x = x.to(self.dtype)
        x = (hadamard_rotate(x) if self.rotates else x).float()
        y = torch.cat(
            [F.linear(x, weight.select(rows).dequantize()) for rows in row_slices(weight.codes)], dim=-1
        )
        y = y if self.bias is None else y + self.bias
        return y if self.float32_output else y.to(self.dtype)


class QuantizedOnLoad(LinearMethod):
    """Shards are cut first, so each is quantised by itself."""

    name: Mode
    rotates = False

    def load(self, module: Projection, activations: torch.dtype) -> Projection:
        prepare = hadamard_rotate if self.rotates else lambda rows: rows
        parts = quantize_rows(module.weight.flatten(0, -2), self.name, prepare)
        stacked = module.weight.shape[:-1]
        encoded = Quantized(*(part.unflatten(0, stacked) for part in parts if part is not None))
        return QuantizedLinear(module, encoded, activations, self.rotates)

    def pack(self, module: Projection) -> nn.Module:
        return Packed(module.weight, module.bias, self.name)

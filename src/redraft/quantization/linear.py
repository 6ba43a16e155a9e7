"""The module that applies quantised weights, and what the formats that are made while loading share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.kernels.quantization import Encoded, KernelWeight, Mode, encode, hadamard_rotate, row_slices
from redraft.kernels.reference import by_expert
from redraft.models.layers import Projection
from redraft.quantization.method import LinearMethod
from redraft.quantization.packed import Packed


class QuantizedLinear(Projection):
    """Quantised weights, unquantised activations. `forward` is the reference for the Triton kernels."""

    quantized = True

    def __init__(self, module: Projection, encoded: Encoded, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoded, self.dtype = encoded, dtype
        self.rotates, self.column_order = encoded.rotated, encoded.column_order
        self.bias, self.float32_output = module.bias, module.float32_output

    @property
    def kernel_weight(self) -> KernelWeight:
        return self.encoded.weight

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        if counts is None:
            return self._multiply(x, self.encoded)
        return by_expert(lambda rows, expert: self._multiply(rows, self.encoded.of_expert(expert)), x, counts)

    def _multiply(self, x: Tensor, encoded: Encoded) -> Tensor:
        x, (weight, rotated, order) = x.to(self.dtype), encoded
        x = x if order is None else x.index_select(-1, order)
        x = (hadamard_rotate(x) if rotated else x).float()
        y = torch.cat(
            [F.linear(x, weight.select(rows).dequantize()) for rows in row_slices(weight.codes)], dim=-1
        )
        y = y if self.bias is None else y + self.bias
        return y if self.float32_output else y.to(self.dtype)


class QuantizedOnLoad(LinearMethod):
    """Shards are cut first, so each is quantised by itself."""

    name: Mode
    rotates = False

    def encode(self, weight: Tensor, packed: bool) -> Encoded:
        """The CPU kernels round activations, so weights that will be `packed` are always rotated."""
        return encode(weight, self.name, self.rotates or packed)

    def load(self, module: Projection, activations: torch.dtype) -> Projection:
        return QuantizedLinear(module, self.encode(module.weight, packed=False), activations)

    def pack(self, module: Projection) -> nn.Module:
        return Packed(self.encode(module.weight, packed=True), module.bias)

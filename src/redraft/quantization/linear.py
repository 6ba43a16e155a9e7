"""Quantises linear modules as they load. Embeddings, norms and routers keep their precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.kernels.quantization import Mode, Quantized, hadamard_rotate, quantize_rows, row_slices
from redraft.kernels.reference import by_expert
from redraft.models.layers import ExpertLinear, Head, Linear


def mode_at(path: str, mode: Mode) -> Mode:
    """int4 goes to MLPs and routed experts, the bulk of a model. The rest is too sensitive, and gets int8."""
    return "int8" if mode == "int4" and (".mlp." not in path or ".shared." in path) else mode


class QuantizedLinear(nn.Module):
    """Quantised weights, unquantised activations. `forward` is the reference for the Triton kernels."""

    def __init__(self, module: Linear | ExpertLinear, mode: Mode, dtype: torch.dtype) -> None:
        super().__init__()
        self.rotates, self.dtype = mode == "int4", dtype
        self.output_dtype = torch.float32 if isinstance(module, Head) else dtype
        self.bias = module.bias if isinstance(module, Linear) else None
        parts = quantize_rows(module.weight.flatten(0, -2), mode, self.prepare)
        shape = module.weight.shape[:-1]
        self.quantized = Quantized(*(part.unflatten(0, shape) for part in parts if part is not None))

    def prepare(self, x: Tensor) -> Tensor:
        return hadamard_rotate(x) if self.rotates else x

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        if counts is None:
            return self._multiply(x, self.quantized)
        return by_expert(lambda rows, expert: self._multiply(rows, self.quantized.select(expert)), x, counts)

    def _multiply(self, x: Tensor, weight: Quantized) -> Tensor:
        x = self.prepare(x.to(self.dtype)).float()
        y = torch.cat(
            [F.linear(x, weight.select(rows).dequantize()) for rows in row_slices(weight.codes)], dim=-1
        )
        return (y if self.bias is None else y + self.bias).to(self.output_dtype)

"""The inference-only stand-in for a linear module, on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from redraft.kernels.cpu.packing import ONE_MATRIX, PackedMatrix
from redraft.kernels.quantization import Mode
from redraft.models.layers import ExpertLinear, Linear


class Packed(nn.Module):
    def __init__(self, module: Linear | ExpertLinear, mode: Mode | None) -> None:
        super().__init__()
        self.matrix = PackedMatrix(module.weight, module.bias if isinstance(module, Linear) else None, mode)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        bounds = ONE_MATRIX if counts is None else np.cumulative_sum(counts.numpy(), include_initial=True)
        return torch.from_numpy(self.matrix.multiply(x.float().contiguous().numpy(), bounds))

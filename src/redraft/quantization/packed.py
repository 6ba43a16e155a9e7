"""The inference-only stand-in for a linear module, on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from redraft.kernels.quantization import Mode


class Packed(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, mode: Mode | None = None) -> None:
        from redraft.kernels.cpu.packing import PackedMatrix  # Numba is slow to import

        super().__init__()
        self.matrix = PackedMatrix(weight, bias, mode)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        rows = x.float().contiguous().numpy()
        if counts is None:
            return torch.from_numpy(self.matrix.multiply(rows))
        bounds = np.cumulative_sum(counts.numpy(), include_initial=True)
        return torch.from_numpy(self.matrix.multiply(rows, bounds))

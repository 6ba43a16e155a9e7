"""The inference-only stand-in for a linear module, on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from redraft.kernels.quantization import Encoded


class Packed(nn.Module):
    def __init__(self, weight: Tensor | Encoded, bias: Tensor | None) -> None:
        from redraft.kernels.cpu.packing import PackedMatrix  # Numba is slow to import

        super().__init__()
        self.matrix = PackedMatrix(weight, bias)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        rows = x.float().contiguous().numpy()
        if counts is None:
            return torch.from_numpy(self.matrix.multiply(rows))
        bounds = np.cumulative_sum(counts.numpy(), include_initial=True)
        return torch.from_numpy(self.matrix.multiply(rows, bounds))

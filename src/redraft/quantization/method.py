"""How the unquantised weights that a checkpoint holds are to be applied."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from redraft.models.config import ModelConfig
from redraft.models.layers import Projection


class LinearMethod(ABC):
    name: str
    prequantized = False  # see `formats.format.CheckpointFormat`

    @abstractmethod
    def bits(self, dtype: torch.dtype) -> float:
        """For each weight, in a model whose unquantised weights have `dtype`."""

    @abstractmethod
    def load(self, module: Projection, activations: torch.dtype) -> Projection:
        """Turns a module filled from the checkpoint into one that PyTorch and the Triton kernels apply."""

    @abstractmethod
    def pack(self, module: Projection) -> nn.Module:
        """The same for the CPU kernels: a `Packed`."""

    def at(self, path: str) -> "LinearMethod":
        """The method of one module, since a format may leave some in another."""
        return self

    def fitted(self, config: ModelConfig, read: Callable[[str], Tensor]) -> "LinearMethod":
        """For one model, if `at` depends on its weights. `read` gives a module's, by its path."""
        return self

    def unmet_need(self, device: torch.device) -> str | None:
        """Why it cannot run there, and what to do."""
        return None

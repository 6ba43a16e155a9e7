"""What a format must say: how its weights are stored, sharded, loaded and applied."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import nn

from redraft.errors import require
from redraft.models.layers import Projection


class StoredTensor(NamedTuple):
    """One of the tensors that a pre-quantised checkpoint holds in place of a weight [outputs, inputs]."""

    dtype: torch.dtype
    # Each is the weight's own, a whole fraction of it (packed codes, or a scale for each group), or 1.
    rows: int
    columns: int
    transposed: bool = False  # in the file


class LinearMethod(ABC):
    """A format that is made from unquantised weights needs only `load` and `pack`.

    One that checkpoints come in also sets `prequantized`, and overrides `reader_of` and `stored`.
    """

    name: str
    prequantized = False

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

    def unmet_need(self, device: torch.device) -> str | None:
        """Why it cannot run there, and what to do."""
        return None

    def reader_of(self, settings: dict[str, Any]) -> "LinearMethod | None":
        """The method for a checkpoint with this `quantization_config`, if it is in this format."""
        return None

    def stored(self, outputs: int, inputs: int) -> dict[str, StoredTensor]:
        """By the last part of each one's name. With none, the checkpoint holds `weight` as usual."""
        return {}

    def shard(self, kept: range, length: int, stored_length: int) -> range:
        """What to read along a stored tensor's axis, to keep `kept` of the weight's `length`."""
        step = length // stored_length
        require(
            not kept.start % step and not kept.stop % step,
            f"{self.name} weights come in groups of {step}, which this split cuts; lower tensor_parallel",
        )
        return range(kept.start // step, kept.stop // step)

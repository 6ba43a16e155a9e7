"""Weights that are already in memory, such as those of a model in training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from redraft.checkpoint.weights import Part, Weights
from redraft.errors import require


class TensorWeights(Weights):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """By the names that the checkpoint's files give them."""
        for name, tensor in tensors.items():
            require(
                isinstance(tensor, Tensor), f"the weight {name} must be a tensor, not {type(tensor).__name__}"
            )
        self.tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        self.shapes: Mapping[str, tuple[int, ...]] = {
            name: tuple(each.shape) for name, each in tensors.items()
        }
        self.dtype = next((each.dtype for each in tensors.values()), torch.float32)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Tensor]]]:
        """Another process must not be sent to this one's GPU for them."""
        return TensorWeights, ({name: tensor.cpu() for name, tensor in self.tensors.items()},)

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        target.copy_(self.tensors[name][part])

"""A quantised checkpoint's weights, under the names and shapes that they had before."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.weights import Part, SafetensorsFiles, StoredWeights, Weights
from redraft.errors import RedraftError, one_line
from redraft.kernels.quantization import Encoded
from redraft.quantization import fp8
from redraft.quantization.formats.format import CheckpointFormat, Matrix

if TYPE_CHECKING:
    from redraft.checkpoint.checkpoint import Checkpoint

T = TypeVar("T")
# Activations, keys and values are not rounded as the checkpoint's authors measured them, so these go unused.
ACTIVATION_SCALE = re.compile(
    r".*(\.(input|output|q|k|v|kv|prob)_(global_)?(scale|zero_point)|activation_scale)"
)


def open_weights(checkpoint: "Checkpoint", device: torch.device | None = None) -> Weights:
    """Downloads them, unless they are here. `device` is where they will be multiplied, if not on the CPU."""
    folder, stored_as = checkpoint.with_weights().folder, checkpoint.stored_as
    if not isinstance(stored_as, CheckpointFormat):
        return StoredWeights(folder)
    reads_fp8 = device is None or device.type == "cpu" or not fp8.METHOD.unmet_need(device)
    weights = QuantizedWeights(SafetensorsFiles(folder), stored_as, reads_fp8)
    # AutoGPTQ gave every module a bias, of zeros where the model has none.
    if biases := {name for name in weights.shapes if name.endswith(".bias")}:
        spare = biases - published_shapes(checkpoint.config, checkpoint.family.names).keys()
        for name in spare:
            if not weights.files.read(name).any():
                del weights.shapes[name]
    return weights


class QuantizedWeights(Weights):
    shapes: dict[str, tuple[int, ...]]

    def __init__(self, files: SafetensorsFiles, stored_as: CheckpointFormat, reads_fp8: bool = True) -> None:
        self.files, self.stored_as = files, stored_as
        self._matrices = self._checked("a matrix", lambda: stored_as.matrices(files))
        parts = {name for matrix in self._matrices.values() for name in matrix.tensors}
        plain = [name for name in files.shapes if name not in parts and not ACTIVATION_SCALE.fullmatch(name)]
        self.dtype = files.main_dtype(plain)
        self.shapes = {name: files.shapes[name] for name in plain}
        self.shapes |= {name: matrix.shape for name, matrix in self._matrices.items()}
        self.encoded_bits = {
            name: matrix.bits for name, matrix in self._matrices.items() if reads_fp8 or not matrix.is_fp8
        }

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        if name in self._matrices:
            target.copy_(self._matrix(name).dequantize()[part])
        else:
            self.files.read_into(target, name, part)

    def read_encoded(self, name: str, part: Part = ()) -> Encoded | None:
        return self._matrix(name).encoded(part) if name in self.encoded_bits else None

    def _matrix(self, name: str) -> Matrix:
        return self._checked(name, lambda: self.stored_as.read(self.files, name, self.shapes[name]))

    def _checked(self, what: str, read: Callable[[], T]) -> T:
        try:
            return read()
        except KeyError as name:
            cause = f"the checkpoint lacks tensor {name.args[0]}"
        except (ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            cause = f"{what} is not as {self.stored_as.name} stores it ({one_line(error)})"
        raise RedraftError(f"{cause}; is this its own config.json?")

"""What a format of quantised checkpoints must say."""

from abc import abstractmethod
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from redraft.kernels.quantization import Encoded
from redraft.quantization.method import LinearMethod
from redraft.quantization.unquantized import UNQUANTIZED, Unquantized

Json = dict[str, Any]
Part = tuple[slice, ...]


class Files(Protocol):
    """A checkpoint's tensors as they are stored."""

    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, str]  # as safetensors names them

    def read(self, name: str) -> Tensor: ...


class StoredMatrix(NamedTuple):
    shape: tuple[int, ...]  # unquantised
    tensors: tuple[str, ...]  # that stand in for it. Some may be absent
    bits: float  # for each weight, once loaded
    is_fp8: bool = False


class Matrix(Protocol):
    def dequantize(self) -> Tensor: ...

    def encoded(self, part: Part) -> Encoded | None:
        """For the kernels, if they can take this part of it."""


class CheckpointFormat(Unquantized):
    """Its tensors say which matrices are quantised, so a config's list of those left out is not needed.

    As a `LinearMethod`, it applies to those that were left out.
    """

    prequantized = True
    code_bits: int  # the fewest that its config names

    @classmethod
    @abstractmethod
    def configured(cls, settings: Json) -> Self:
        """Raises NotImplementedError, by `only`, for a variant that cannot be read."""

    @abstractmethod
    def matrices(self, files: Files) -> dict[str, StoredMatrix]:
        """By the name that each would have if it were not quantised."""

    @abstractmethod
    def read(self, files: Files, name: str, shape: tuple[int, ...]) -> Matrix: ...

    def bits(self, dtype: torch.dtype) -> float:
        """A lower bound, for weights that are not here yet."""
        return self.code_bits

    def at(self, path: str) -> LinearMethod:
        return UNQUANTIZED if path == "head" else self


def only(settings: Json, key: str, supported: Container[object]) -> Any:
    """The setting's value. An absent one is None."""
    value = settings.get(key)
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise NotImplementedError(key if isinstance(value, dict | list) else f"{key}={value}")
    return value


def with_suffix(files: Files, suffix: str) -> list[str]:
    """The names that end so, without it."""
    return [name.removesuffix(suffix) for name in files.shapes if name.endswith(suffix)]


def loaded_bits(code_bits: int, groups: int, columns: int) -> float:
    """With a float32 scale and offset for each group."""
    return code_bits + 64 * groups / columns

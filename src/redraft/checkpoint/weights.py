"""Sources of weights: a checkpoint's safetensors files, or a random generator."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from redraft.errors import RedraftError, require
from redraft.kernels.quantization import Encoded
from redraft.utils.files import read_json

INDEX_FILE = "model.safetensors.index.json"
STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}


Part = tuple[slice, ...]


class Weights(ABC):
    """Tensors by their published names. One that is stored quantised has its unquantised name and shape."""

    shapes: Mapping[str, tuple[int, ...]]
    dtype: torch.dtype
    encoded_bits: Mapping[str, float] = {}  # for each weight of the tensors that `read_encoded` gives

    @abstractmethod
    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None: ...

    def read_encoded(self, name: str, part: Part = ()) -> Encoded | None:
        """As it is stored, if that is quantised and the kernels can multiply it."""
        return None


class StoredWeights(Weights):
    def __init__(self, folder: Path, prequantized: bool = False) -> None:
        self.folder, self.prequantized = folder, prequantized
        self.shapes: Mapping[str, tuple[int, ...]] = {}
        self._files: dict[str, tuple[Path, safe_open]] = {}
        sizes: Counter[torch.dtype] = Counter()
        for shard in shard_names(folder):
            file = _open(folder / shard)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                require(
                    prequantized or tensor.get_dtype() in STORED_DTYPES,
                    f"{name} is stored as {tensor.get_dtype()}; use an unquantised checkpoint",
                )
                self.shapes[name], self._files[name] = tuple(tensor.get_shape()), (folder / shard, file)
                if dtype := STORED_DTYPES.get(tensor.get_dtype()):
                    sizes[dtype] += torch.Size(self.shapes[name]).numel()
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def __reduce__(self) -> tuple[type, tuple[Path, bool]]:
        """Another process opens the files for itself."""
        return StoredWeights, (self.folder, self.prequantized)

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        path, file = self._files[name]
        # Only through a mapping does safetensors read less than the whole tensor.
        target.copy_(safe_open(path, "pt").get_slice(name)[part] if part else file.get_tensor(name))

    def read(self, name: str) -> Tensor:
        return self._files[name][1].get_tensor(name)

    def same(self, first: str, second: str) -> bool:
        return first in self.shapes and second in self.shapes and self.read(first).equal(self.read(second))

    def hide(self, name: str) -> None:
        """From whatever loads these weights in this process."""
        self.shapes = {other: shape for other, shape in self.shapes.items() if other != name}


class RandomWeights(Weights):
    """Seeded by name, so that the values do not depend on the order of loading."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, seed: int = 0) -> None:
        self.shapes, self.dtype, self.seed = shapes, dtype, seed

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        if part:
            self.read_into(whole := target.new_empty(self.shapes[name]), name)
            target.copy_(whole[part])
        elif target.ndim == 1:
            target.fill_(0 if name.endswith("bias") else 1)
        else:
            generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode(), self.seed))
            target.uniform_(-0.035, 0.035, generator=generator)  # a deviation of 0.02


def read_all(weights: Weights) -> dict[str, Tensor]:
    tensors = {name: torch.empty(shape, dtype=weights.dtype) for name, shape in weights.shapes.items()}
    for name, tensor in tensors.items():
        weights.read_into(tensor, name)
    return tensors


def shard_names(folder: Path) -> list[str]:
    index = read_json(folder / INDEX_FILE).get("weight_map", {})
    require(
        isinstance(index, dict) and all(isinstance(name, str) for name in index.values()),
        f"{folder / INDEX_FILE} does not map tensors to files; download it again",
    )
    return sorted(set(index.values())) or ["model.safetensors"]


def _open(path: Path) -> safe_open:
    require(path.exists(), f"{path} is missing; download the checkpoint again (only safetensors are read)")
    try:
        # Read, not mapped: mapped pages would count as a second copy of the weights.
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise RedraftError(f"{path} is truncated or damaged ({error}); download it again") from None

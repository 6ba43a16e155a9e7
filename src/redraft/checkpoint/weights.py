"""Sources of weights: a checkpoint's safetensors files, or a random generator."""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from redraft.errors import RedraftError, require
from redraft.kernels.quantization import Encoded
from redraft.quantization.formats.format import Part
from redraft.utils.files import read_json

MAPPED_FROM_BYTES = 2**22
INDEX_FILE = "model.safetensors.index.json"
STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}


class Weights(ABC):
    """Tensors by their published names. One that is stored quantised has its unquantised name and shape."""

    shapes: Mapping[str, tuple[int, ...]]
    dtype: torch.dtype
    encoded_bits: Mapping[str, float] = {}  # for each weight of the tensors that `read_encoded` gives
    has_adapter = False  # whether the model's adapter, if any, is merged into them already

    @abstractmethod
    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None: ...

    def read_encoded(self, name: str, part: Part = ()) -> Encoded | None:
        """As it is stored, if that is quantised and the kernels can multiply it."""
        return None


class SafetensorsFiles:
    """A checkpoint's tensors as they are stored, however they are spread over files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: Mapping[str, tuple[int, ...]] = {}
        self.dtypes: Mapping[str, str] = {}
        self._files: dict[str, tuple[Path, safe_open]] = {}
        for shard in shard_names(folder):
            file = _open(folder / shard)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                self.shapes[name], self.dtypes[name] = tuple(tensor.get_shape()), tensor.get_dtype()
                self._files[name] = folder / shard, file

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Another process opens the files for itself."""
        return type(self), (self.folder,)

    def main_dtype(self, names: Iterable[str]) -> torch.dtype:
        """That of most of these tensors' weights, which must all be unquantised."""
        sizes: Counter[torch.dtype] = Counter()
        for name in names:
            stored = self.dtypes[name]
            require(stored in STORED_DTYPES, f"{name} is stored as {stored}; use an unquantised checkpoint")
            sizes[STORED_DTYPES[stored]] += math.prod(self.shapes[name])
        return max(sizes, key=sizes.__getitem__, default=torch.float32)

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        path, file = self._files[name]
        if not part and target.nbytes < MAPPED_FROM_BYTES:
            target.copy_(file.get_tensor(name))
            return
        # A mapping saves a copy, and reads only the part. It is closed at once, so its pages do not add up.
        mapped = safe_open(path, "pt")
        target.copy_(mapped.get_slice(name)[part] if part else mapped.get_tensor(name))

    def read(self, name: str) -> Tensor:
        return self._files[name][1].get_tensor(name)


class StoredWeights(SafetensorsFiles, Weights):
    """An unquantised checkpoint's."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.dtype = self.main_dtype(self.shapes)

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

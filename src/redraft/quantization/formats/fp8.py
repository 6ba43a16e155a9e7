"""E4M3 weights with a scale for each tensor, row or block, as transformers and AutoFP8 write them."""

from dataclasses import dataclass
from typing import Self

from redraft.quantization.formats.codes import Codes
from redraft.quantization.formats.format import CheckpointFormat, Files, Json, StoredMatrix, loaded_bits, only

# Whatever its name suggests, `_scale_inv` multiplies the codes too.
SCALES = ("_scale_inv", "_scale")


@dataclass(frozen=True)
class Fp8(CheckpointFormat):
    name = "fp8"
    code_bits = 8

    blocks: tuple[tuple[int, ...], ...]

    @classmethod
    def configured(cls, settings: Json) -> Self:
        only(settings, "fmt", (None, "e4m3"))
        block = settings.get("weight_block_size")
        return cls((tuple(block),) if block else ())

    def matrices(self, files: Files) -> dict[str, StoredMatrix]:
        return {name: byte_matrix(files, name) for name, dtype in files.dtypes.items() if dtype == "F8_E4M3"}

    def read(self, files: Files, name: str, shape: tuple[int, ...]) -> Codes:
        return Codes.in_blocks(files.read(name), files.read(_scales_name(files, name)), blocks=self.blocks)


def byte_matrix(files: Files, name: str) -> StoredMatrix:
    """One whose 8-bit codes have its own name and shape."""
    shape, scales = files.shapes[name], _scales_name(files, name)
    groups = files.shapes[scales][-1] if len(files.shapes[scales]) == len(shape) else 1
    tensors = name, scales, f"{name}_zero_point", f"{name}_g_idx"
    return StoredMatrix(shape, tensors, loaded_bits(8, groups, shape[-1]), files.dtypes[name] == "F8_E4M3")


def _scales_name(files: Files, name: str) -> str:
    return next((name + suffix for suffix in SCALES if name + suffix in files.shapes), name + SCALES[-1])


FORMAT = Fp8

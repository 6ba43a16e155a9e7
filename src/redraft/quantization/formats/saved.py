"""Redraft's own format, which `LLM.save` writes: the kernels' encodings, under the published names."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from redraft.errors import require
from redraft.kernels.quantization import GROUP, Encoded, Quantized, hadamard_rotate
from redraft.quantization import int8
from redraft.quantization.formats.format import (
    CheckpointFormat,
    Files,
    Json,
    Part,
    StoredMatrix,
    only,
    with_suffix,
)
from redraft.quantization.fp8 import METHOD as FP8
from redraft.quantization.method import LinearMethod

FORMAT_VERSION = 1
TENSORS = (*Quantized._fields, "shape")


@dataclass(frozen=True)
class Saved(CheckpointFormat):
    name = "redraft"

    mode: str
    rotated_int8: bool  # as on the CPU kernels. 4-bit codes always are
    calibrated: bool
    source_weights: str  # the digest of the unquantised ones, by which a drafter knows them

    @classmethod
    def configured(cls, settings: Json) -> Self:
        version = settings["format_version"]
        require(
            version == FORMAT_VERSION, f"the model was saved in format {version}; upgrade Redraft to read it"
        )
        mode = only(settings, "mode", ("int8", "fp8", "int4"))
        return cls(mode, settings["rotated_int8"], settings["calibrated"], settings["source_weights"])

    @property
    def settings(self) -> Json:
        return {"quant_method": self.name, "format_version": FORMAT_VERSION} | vars(self)

    def bits(self, dtype: torch.dtype) -> float:
        return 4 if self.mode == "int4" else 8

    def at(self, path: str) -> LinearMethod:
        """A tied head is not stored, but made from the embedding again."""
        return self if path != "head" else FP8 if self.mode == "fp8" else int8.METHOD

    def matrices(self, files: Files) -> dict[str, StoredMatrix]:
        found = {}
        for name in with_suffix(files, "_codes"):
            shape, dtype = tuple(files.read(f"{name}_shape").tolist()), files.dtypes[f"{name}_codes"]
            bits, tensors = 4 + 32 / GROUP if dtype == "U8" else 8, [f"{name}_{kind}" for kind in TENSORS]
            found[name] = StoredMatrix(shape, tuple(tensors), bits, dtype == "F8_E4M3")
        return found

    def read(self, files: Files, name: str, shape: tuple[int, ...]) -> "SavedMatrix":
        codes, scales = files.read(f"{name}_codes"), files.read(f"{name}_scales")
        weight = Quantized(
            codes, scales, files.read(f"{name}_offsets") if codes.dtype == torch.uint8 else None
        )
        rotated = weight.bits == 4 or self.rotated_int8
        rows, columns = shape[:-1], shape[-1] + -shape[-1] % GROUP * rotated
        lines = (*rows, columns // GROUP) if weight.bits == 4 else rows
        expected = (*rows, columns * weight.bits // 8), lines, lines
        if any(part is not None and part.shape != own for part, own in zip(weight, expected, strict=True)):
            raise ValueError("its codes and scales do not have its shape")
        return SavedMatrix(weight, rotated, shape[-1])


def saved_tensors(name: str, weight: Quantized, shape: tuple[int, ...]) -> dict[str, Tensor]:
    parts = zip(TENSORS, (*weight, torch.tensor(shape)), strict=True)
    return {f"{name}_{kind}": part for kind, part in parts if part is not None}


class SavedMatrix(NamedTuple):
    weight: Quantized
    rotated: bool
    inputs: int

    def dequantize(self) -> Tensor:
        values = self.weight.dequantize()
        return hadamard_rotate(values)[..., : self.inputs] if self.rotated else values  # its own inverse

    def encoded(self, part: Part) -> Encoded | None:
        row_axes = self.weight.codes.ndim - 1
        weight, (first, stop, _) = self.weight.select(part[:row_axes]), slice(None).indices(self.inputs)
        if len(part) > row_axes:
            first, stop, _ = part[-1].indices(self.inputs)
        if self.rotated:
            if first % GROUP or (stop % GROUP and stop < self.inputs):
                return None  # a rotated group cannot be cut
            stop += -stop % GROUP
        codes, scales, offsets = weight
        if offsets is not None:
            scales, offsets = (each[..., first // GROUP : stop // GROUP] for each in (scales, offsets))
        codes = codes[..., first * weight.bits // 8 : stop * weight.bits // 8]
        return Encoded(Quantized(codes, scales, offsets), self.rotated)


FORMAT = Saved

"""AWQ's GEMM layout, as AutoAWQ writes it: transposed, with 4-bit codes packed along the outputs."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from redraft.quantization.formats.codes import Codes, unpack_words
from redraft.quantization.formats.format import (
    CheckpointFormat,
    Files,
    Json,
    StoredMatrix,
    loaded_bits,
    only,
    with_suffix,
)

TENSORS = ("qweight", "qzeros", "scales")


@dataclass(frozen=True)
class Awq(CheckpointFormat):
    name = "awq"
    code_bits = 4

    @classmethod
    def configured(cls, settings: Json) -> Self:
        for key in ("version", "format", "checkpoint_format"):
            only(settings, key, (None, "gemm"))
        only(settings, "bits", (None, 4))
        if settings.get("backend") == "llm-awq":
            raise NotImplementedError("backend=llm-awq")
        return cls()

    def matrices(self, files: Files) -> dict[str, StoredMatrix]:
        found = {}
        for module in with_suffix(files, ".qweight"):
            inputs, (groups, outputs) = files.shapes[f"{module}.qweight"][0], files.shapes[f"{module}.scales"]
            tensors = tuple(f"{module}.{kind}" for kind in TENSORS)
            found[f"{module}.weight"] = StoredMatrix(
                (outputs, inputs), tensors, loaded_bits(4, groups, inputs)
            )
        return found

    def read(self, files: Files, name: str, shape: tuple[int, ...]) -> Codes:
        codes, zeros, scales = (files.read(name.removesuffix("weight") + kind) for kind in TENSORS)
        return Codes.in_blocks(_unpacked(codes), scales.T, _unpacked(zeros))


def _unpacked(words: Tensor) -> Tensor:
    """A word holds eight outputs: the even ones, and then the odd."""
    return unpack_words(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)


FORMAT = Awq

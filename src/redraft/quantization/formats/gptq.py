"""GPTQ, as AutoGPTQ and GPTQModel write it: transposed, with codes packed along the inputs."""

from dataclasses import dataclass
from typing import Self

import torch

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

TENSORS = ("qweight", "qzeros", "scales", "g_idx")
ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Gptq(CheckpointFormat):
    name = "gptq"

    code_bits: int
    group_size: int
    zeros_less_one: bool  # as the first version of the format stores them

    @classmethod
    def configured(cls, settings: Json) -> Self:
        versions = {only(settings, key, (None, "gptq", "gptq_v2")) for key in ("checkpoint_format", "format")}
        only(settings, "pack_dtype", (None, "int32"))
        only(settings, "is_marlin_format", (None, False))
        only(settings, "rotation", (None,))
        only(settings, "adapter", (None,))
        for own in (settings.get("dynamic") or {}).values():
            only(own or {}, "bits", (None, 4, 8))
        return cls(only(settings, "bits", (4, 8)), settings.get("group_size", -1), "gptq_v2" not in versions)

    def matrices(self, files: Files) -> dict[str, StoredMatrix]:
        found = {}
        for module in with_suffix(files, ".qweight"):
            (words, outputs), bits = files.shapes[f"{module}.qweight"], _bits(files, module)
            inputs, groups = words * 32 // bits, files.shapes[f"{module}.scales"][0]
            tensors = tuple(f"{module}.{kind}" for kind in TENSORS)
            found[f"{module}.weight"] = StoredMatrix(
                (outputs, inputs), tensors, loaded_bits(bits, groups, inputs)
            )
        return found

    def read(self, files: Files, name: str, shape: tuple[int, ...]) -> Codes:
        module, (outputs, inputs) = name.removesuffix(".weight"), shape
        bits, codes = _bits(files, module), files.read(f"{module}.qweight").T
        zeros = files.read(f"{module}.qzeros") + ONE_IN_EACH_FIELD[bits] * self.zeros_less_one
        if f"{module}.g_idx" in files.shapes:
            groups = files.read(f"{module}.g_idx").long()
        else:
            groups = torch.arange(inputs) // (self.group_size if self.group_size > 0 else inputs)
        scales, zeros = files.read(f"{module}.scales").T, unpack_words(zeros, bits).T[:outputs]
        return Codes.unsigned(unpack_words(codes, bits), bits, scales, zeros, groups)


def _bits(files: Files, module: str) -> int:
    """Modules may differ in this."""
    return 8 if 4 * files.shapes[f"{module}.qzeros"][1] >= files.shapes[f"{module}.qweight"][1] else 4


FORMAT = Gptq

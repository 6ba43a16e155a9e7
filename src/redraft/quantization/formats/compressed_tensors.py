"""compressed-tensors, which llm-compressor writes: packed integers, int8, E4M3 and NVFP4."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from redraft.quantization.formats.codes import Codes, split_bytes, unpack_words
from redraft.quantization.formats.format import (
    CheckpointFormat,
    Files,
    Json,
    StoredMatrix,
    loaded_bits,
    only,
    with_suffix,
)
from redraft.quantization.formats.fp8 import byte_matrix

LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
STRATEGIES = (None, "tensor", "channel", "group", "tensor_group", "block")
PACKED_TENSORS = ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale")
# E2M1's sixteen values are whole numbers once doubled.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class CompressedTensors(CheckpointFormat):
    name = "compressed-tensors"

    code_bits: int
    blocks: tuple[tuple[int, ...], ...]
    asymmetric: bool  # whether every quantised matrix is

    @classmethod
    def configured(cls, settings: Json) -> Self:
        only(settings, "transform_config", (None, {}))
        only(settings.get("sparsity_config") or {}, "format", (None, "dense"))
        schemes = []
        for group in (settings.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                only(group if group.get("format") else settings, "format", LAYOUTS)
                only(weights, "type", (None, "int", "float"))
                only(weights, "num_bits", (4, 8))
                only(weights, "strategy", STRATEGIES)
                schemes.append(weights)
        return cls(
            min((each["num_bits"] for each in schemes), default=16),
            tuple(tuple(each["block_structure"]) for each in schemes if each.get("block_structure")),
            not any(each.get("symmetric", True) for each in schemes),
        )

    def matrices(self, files: Files) -> dict[str, StoredMatrix]:
        whole = [name for name in with_suffix(files, "_scale") if files.dtypes.get(name) in ("I8", "F8_E4M3")]
        found = {name: byte_matrix(files, name) for name in whole}
        for name in with_suffix(files, "_packed"):
            *rows, words = files.shapes[f"{name}_packed"]
            if _is_fp4(files, name):
                columns, bits = 2 * words, 8
            else:
                columns = int(files.read(f"{name}_shape")[-1])
                bits = _bits(words, columns)
            groups, tensors = files.shapes[f"{name}_scale"][-1], [f"{name}_{kind}" for kind in PACKED_TENSORS]
            found[name] = StoredMatrix((*rows, columns), tuple(tensors), loaded_bits(bits, groups, columns))
        return found

    def read(self, files: Files, name: str, shape: tuple[int, ...]) -> Codes:
        scales, zeros = files.read(f"{name}_scale"), None
        if self.asymmetric or f"{name}_zero_point" in files.shapes:
            zeros = files.read(f"{name}_zero_point")
        if name in files.shapes:
            codes = Codes.in_blocks(files.read(name), scales, zeros, self.blocks)
        elif _is_fp4(files, name):
            scales = scales.float() / files.read(f"{name}_global_scale").float() / 2
            codes = Codes.in_blocks(_doubled_fp4(files.read(f"{name}_packed")), scales)
        else:
            codes = self._unpacked(files.read(f"{name}_packed"), shape, scales, zeros)
        groups = files.read(f"{name}_g_idx").long() if f"{name}_g_idx" in files.shapes else None
        return codes if groups is None or (groups < 0).all() else replace(codes, groups=groups)  # -1 is unset

    def _unpacked(self, words: Tensor, shape: tuple[int, ...], scales: Tensor, zeros: Tensor | None) -> Codes:
        """Packing moves the signed codes up by half of their range. Zeros may be packed too, by row."""
        bits = _bits(words.shape[-1], shape[-1])
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_words(zeros.mT, bits).mT[..., : shape[-2], :]
        elif zeros is not None:
            zeros = zeros.float() + 2 ** (bits - 1)
        grid = Codes.in_blocks(unpack_words(words, bits)[..., : shape[-1]], scales, zeros, self.blocks)
        return Codes.unsigned(grid.codes, bits, grid.scales, grid.zeros, grid.groups)


def _is_fp4(files: Files, name: str) -> bool:
    return files.dtypes[f"{name}_packed"] == "U8"


def _bits(words: int, columns: int) -> int:
    return 8 if 4 * words >= columns else 4


def _doubled_fp4(octets: Tensor) -> Tensor:
    return torch.tensor(DOUBLED_FP4, dtype=torch.int8)[split_bytes(octets).int()]


FORMAT = CompressedTensors

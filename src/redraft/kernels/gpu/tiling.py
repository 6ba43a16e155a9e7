"""How each matrix product is cut up."""

from typing import NamedTuple

import triton


class Tiling(NamedTuple):
    block_n: int  # rows of the weights
    block_m: int  # positions
    block_k: int
    warps: int
    stages: int
    prefetch: int = 0  # bytes of each row
    splits: int = 1


def linear_tiling(rows: int, width: int, inner: int, bits: int, may_split: bool, hopper: bool) -> Tiling:
    if bits == 32:
        return Tiling(32, 32, 64, 4, 2, 512, 16 if may_split else 1)
    block_m = 32 if rows <= 32 else 64
    if triton.cdiv(rows, block_m) * width >= 64 * 128:
        return Tiling(64, block_m, 128, 4, 3)
    return Tiling(32, block_m, 128, 2, 4, 4096, 4 if may_split else 1)


def grouped_tiling(pairs_each: float, inner: int, bits: int, hopper: bool) -> Tiling:
    if bits == 32:
        return Tiling(64, 16, 64, 8, 2)
    if pairs_each > 4:
        return Tiling(64, 64, 128, 8, 3)
    return Tiling(64, 16, 128, 4, 3) if bits == 16 else Tiling(32, 16, 256, 2, 3)

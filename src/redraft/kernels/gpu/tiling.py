"""How each matrix product is cut up.

Quantised weights take two warps where they can. With four, Triton uses Hopper's warp-group product, for which
it reads such weights from shared memory two bytes at a time.
"""

from typing import NamedTuple

import triton

ENOUGH_TILES = 128  # one for each of a large card's multiprocessors


class Tiling(NamedTuple):
    block_n: int  # rows of the weights
    block_m: int  # positions
    block_k: int
    warps: int
    stages: int
    splits: int = 1  # of the inner dimension, among programs


def linear_tiling(rows: int, width: int, bits: int, may_split: bool) -> Tiling:
    if bits == 32:
        return Tiling(32, 32, 64, 4, 2, 16 if may_split and rows <= 64 else 1)
    block_m = 32 if rows <= 32 else 64
    wide = triton.cdiv(rows, block_m) * width >= 64 * ENOUGH_TILES
    if wide and (bits == 16 or block_m == 64):
        return Tiling(64, block_m, 128, 4, 3)
    return Tiling(32, block_m, 128, 2, 4, 4 if may_split and not wide else 1)


def grouped_tiling(pairs_an_expert: float, bits: int) -> Tiling:
    if bits == 32:
        return Tiling(64, 16, 64, 8, 2)
    if pairs_an_expert > 4:
        return Tiling(64, 64, 128, 8, 3)  # four warps would spill on sm_80
    return Tiling(64, 16, 128, 4, 3) if bits == 16 else Tiling(32, 16, 128, 2, 4)

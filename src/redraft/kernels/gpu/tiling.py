"""How each matrix product is cut up, from a sweep on an H100.

For a few positions, quantised experts take two warps. With four, Triton uses Hopper's warp-group product,
for which it reads such weights from shared memory two bytes at a time.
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


def linear_tiling(rows: int, width: int, bits: int, may_split: bool, hopper: bool) -> Tiling:
    if bits == 32:
        return Tiling(32, 32, 64, 4, 2, 16 if may_split and rows <= 64 else 1)
    if rows > 128 and bits == 8 and hopper:
        return Tiling(128, 128, 64, 8, 3)
    block_m = 32 if rows <= 32 else 64
    if triton.cdiv(rows, block_m) * width >= 64 * ENOUGH_TILES:
        return Tiling(64, block_m, 128, 4, 3)
    if may_split and width >= 4096 and bits == 16 and hopper:
        return Tiling(64, block_m, 256, 4, 3, 2)
    if may_split:
        return Tiling(32, block_m, 128, 2, 4, 4)
    if bits == 16:
        return Tiling(64, block_m // 2, 128, 4, 4)
    return Tiling(32, block_m // 2, 128, 2 if width > 1024 else 4, 5)


def grouped_tiling(pairs_an_expert: float, bits: int, gated: bool, hopper: bool) -> Tiling:
    if bits == 32:
        return Tiling(64, 16, 64, 8, 2)
    if pairs_an_expert <= 4:
        if bits == 16:
            return Tiling(64, 16, 128, 4, 3)
        return Tiling(32, 16, 256, 2, 3) if gated else Tiling(64, 16, 128, 2, 3)
    if not hopper:
        return Tiling(64, 64, 128, 8, 3)  # four warps would spill
    if bits == 4:
        return Tiling(64, 64, 128, 4, 3) if gated else Tiling(64, 32, 128, 2, 2)
    return Tiling(64, 64, 64, 4, 4) if bits == 16 else Tiling(128, 64, 128, 4, 3)

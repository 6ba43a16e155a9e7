"""How each matrix product is cut up.

The tiles come from a sweep on an H100, except those for 8-bit activations and for rotated results, which were
chosen from the compiled code. For a few positions, quantised experts take two warps. With four, Triton uses
Hopper's warp-group product, for which it reads such weights from shared memory two bytes at a time.
"""

from typing import NamedTuple

import triton

from redraft.kernels import eight_bit, quantization

ENOUGH_TILES = 128  # one for each of a large card's multiprocessors
ROTATED_ROWS = 2 * quantization.GROUP  # the gate and up rows that make one group of results


class Work(NamedTuple):
    weight_bits: int
    by_group: bool  # whether a row of weights has several scales, which take registers
    activation_bits: int
    rotates: bool  # its result
    hopper: bool


class Tiling(NamedTuple):
    block_n: int  # rows of the weights
    block_m: int  # positions
    block_k: int
    warps: int
    stages: int
    splits: int = 1  # of the inner dimension, among programs

    def block_k_beside(self, own: Work, other: Work) -> int:
        """For a second product in the same kernel, whose wider weights must not take more shared memory."""
        if other.activation_bits == 8:
            return eight_bit.GROUP
        return max(min(self.block_k * own.weight_bits // other.weight_bits, self.block_k), 64)


def linear_tiling(rows: int, width: int, may_split: bool, work: Work) -> Tiling:
    bits, hopper = work.weight_bits, work.hopper
    if work.activation_bits == 32:
        return Tiling(32, 32, 64, 4, 2, 16 if may_split and rows <= 64 else 1)
    if work.activation_bits == 8:
        if rows * width >= 128 * 128 * ENOUGH_TILES and hopper:
            return Tiling(64 if work.by_group else 128, 128, eight_bit.GROUP, 8, 3)
        return Tiling(64, 64, eight_bit.GROUP, 4, 4)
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


def grouped_tiling(pairs_an_expert: float, gated: bool, work: Work) -> Tiling:
    bits = work.weight_bits
    if work.activation_bits == 32:
        return Tiling(ROTATED_ROWS if work.rotates else 64, 16, 64, 8, 2)
    if work.activation_bits == 8:
        if not work.hopper:
            return Tiling(64, 64, eight_bit.GROUP, 8, 3)  # four warps would spill
        # Three such programs share a multiprocessor. Each item of work unpacks 4-bit weights anew.
        if pairs_an_expert > (16 if bits == 4 else 48):
            return Tiling(64, 64, eight_bit.GROUP, 4, 4)
        return Tiling(128, 32, eight_bit.GROUP, 4, 3)
    if work.rotates:
        return (
            Tiling(ROTATED_ROWS, 16, 64, 2, 4)
            if pairs_an_expert <= 4
            else Tiling(ROTATED_ROWS, 32, 128, 8, 3)
        )
    if pairs_an_expert <= 4:
        if bits == 16:
            return Tiling(64, 16, 128, 4, 3)
        return Tiling(32, 16, 256 if work.hopper else 128, 2, 3) if gated else Tiling(64, 16, 128, 2, 3)
    if not work.hopper or (work.by_group and bits == 8):
        return Tiling(64, 64, 128, 8, 3)  # four warps would spill
    if bits == 4:
        return Tiling(64, 64, 128, 4, 3) if gated else Tiling(64, 32, 128, 2, 2)
    return Tiling(64, 64, 64, 4, 4) if bits == 16 else Tiling(128, 64, 128, 4, 3)

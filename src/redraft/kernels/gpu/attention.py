"""Attention over the KV pool, where each query sees its own range of keys.

A program takes one tile: a few consecutive positions of one span, with all the query heads that share
one KV head. A short step has too few tiles to fill the card, so their keys are split among programs, and a
second kernel merges the results. Over a short context, that would cost more than it saves.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels import PAGE
from redraft.kernels.gpu.dependent_launch import is_like_hopper, launch_options, wait_for_previous_kernel

_PAGE = tl.constexpr(PAGE)
TILE_ROWS = 64
ENOUGH_PROGRAMS = 256
FEW_KEYS = 256  # up to this many are never split


class Heads(Protocol):
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...


def tile_positions(heads: int, kv_heads: int, dim: int) -> int:
    rows = TILE_ROWS if dim <= 256 else TILE_ROWS // 2  # the result must fit in registers
    return max(rows // triton.next_power_of_2(heads // kv_heads), 1)


def tile_positions_for(layers: Sequence[Heads]) -> int:
    """A step's tiles serve every layer. One that takes fewer positions at once cuts each into pieces."""
    return max(tile_positions(layer.heads, layer.kv_heads, layer.head_dim) for layer in layers)


@triton.jit
def _attend(
    queries, keys, values, page_table, tiles, block_starts, visible, ancestors, out, log_sums, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SPLITS: tl.constexpr, PIECES: tl.constexpr,
    POSITIONS: tl.constexpr, SHARING: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tiles + 3 * (tl.program_id(0) // PIECES), tl.program_id(1), tl.program_id(2)
    earlier = tl.program_id(0) % PIECES * POSITIONS
    first, count, pages = tl.load(tile) + earlier, tl.load(tile + 1) - earlier, page_table + tl.load(tile + 2)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)  # the tiles were copied in before the step's first kernel
    if count <= 0:
        return
    lanes, dims = tl.arange(0, POSITIONS * SHARING), tl.arange(0, BLOCK_DIM)
    rows, member = first + lanes // SHARING, lanes % SHARING
    live = (lanes // SHARING < count) & (member < HEADS // KV_HEADS)
    heads = rows * HEADS + kv_head * (HEADS // KV_HEADS) + member
    live_dims = live[:, None] & (dims < DIM)[None, :]
    q = tl.load(queries + heads[:, None] * DIM + dims[None, :], live_dims, 0)
    limits = tl.load(visible + rows, live, 0)
    branches = tl.load(ancestors + rows, live, 0)
    # A draft token's furthest ancestor is itself, the highest bit. Its place is the exponent of a float.
    reach = tl.where(branches > 0, (branches.to(tl.float64).to(tl.int64, bitcast=True) >> 52) - 1022, 0)

    longest = tl.max(limits + reach.to(tl.int32))
    skipped, all_see_from, all_see_below = 0, 0, tl.min(tl.where(live, limits, longest))
    if WINDOW is not None:
        first_keys = tl.load(block_starts + rows, live, 0) - (WINDOW - 1)
        for node in range(32 - WINDOW):  # a branch that is deeper than the window loses its first nodes
            branches = tl.where(first_keys - limits > node, branches & (branches - 1), branches)
        first_keys = tl.minimum(first_keys, limits)
        skipped = tl.maximum(tl.min(tl.where(live, first_keys, longest)), 0) // BLOCK_KEYS * BLOCK_KEYS
        all_see_from = tl.max(tl.where(live, first_keys, 0))
    share = tl.cdiv(longest - skipped, SPLITS * BLOCK_KEYS) * BLOCK_KEYS
    keys, values = keys + kv_head * DIM, values + kv_head * DIM
    peak = tl.full([POSITIONS * SHARING], -1e30, tl.float32)
    total = tl.zeros([POSITIONS * SHARING], tl.float32)
    mixed = tl.zeros([POSITIONS * SHARING, BLOCK_DIM], tl.float32)
    for start in range(
        skipped + split * share, tl.minimum(skipped + (split + 1) * share, longest), BLOCK_KEYS
    ):
        seen = start + tl.arange(0, BLOCK_KEYS)
        slots = tl.load(pages + seen // _PAGE, seen < longest, 0).to(tl.int64) * _PAGE + seen % _PAGE
        at = slots[:, None] * (KV_HEADS * DIM) + dims[None, :]
        written = (seen < longest)[:, None] & (dims < DIM)[None, :]
        scores = tl.dot(q, tl.trans(tl.load(keys + at, written, 0)), input_precision="ieee") * scale
        if (start < all_see_from) | (start + BLOCK_KEYS > all_see_below):  # most keys need no mask
            beyond = seen[None, :] - limits[:, None]
            on_branch = ((branches[:, None] >> tl.minimum(tl.maximum(beyond, 0), 31)) & 1) == 1
            scores = tl.where((beyond < 0) | on_branch, scores, float("-inf"))
            if WINDOW is not None:
                scores = tl.where(seen[None, :] >= first_keys[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        v = tl.load(values + at, written, 0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split may hold no key that this query sees
    parts = heads * SPLITS + split
    tl.store(out + parts[:, None] * DIM + dims[None, :], mixed / total[:, None], live_dims)
    if SPLITS > 1:
        tl.store(log_sums + parts, peak + tl.log2(total), live)


@triton.jit
def _merge(
    parts, log_sums, visible, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    padding = tl.load(visible + head // HEADS) == 0
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if padding:
        return
    splits, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_DIM)
    log_sum = tl.load(log_sums + splits)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    mixed = tl.load(parts + splits[:, None] * DIM + dims[None, :], (dims < DIM)[None, :], 0)
    tl.store(out + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), dims < DIM)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    tiles: Tensor,
    tile_size: int,
    block_starts: Tensor,
    visible: Tensor,
    ancestors: Tensor,
    window: int | None,
    query_scale: float,
    many_keys: bool = True,
) -> Tensor:
    """`KVPool.for_step`. `tiles` has the first three columns of `packing.tiles_of`.

    Padding has no tile and a visible length of 0. Its output is left unwritten.
    """
    (rows, heads, dim), kv_heads = queries.shape, keys.shape[1]
    positions = min(tile_positions(heads, kv_heads, dim), tile_size)
    pieces = tile_size // positions
    splits = splits_for(len(tiles) * pieces * kv_heads) if many_keys else 1
    block_keys, warps, stages = _plan(splits, queries)
    out = torch.empty_like(queries)
    parts = queries.new_empty(rows, heads, splits, dim, dtype=torch.float32) if splits > 1 else out
    log_sums = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    block_dim, launch = max(triton.next_power_of_2(dim), 16), launch_options(out.device)
    _attend[len(tiles) * pieces, kv_heads, splits](
        queries, keys, values, page_table, tiles, block_starts, visible, ancestors, parts, log_sums,
        query_scale * dim**-0.5 * 1.4426950408889634, heads, kv_heads, dim, window, splits, pieces,
        positions, triton.next_power_of_2(heads // kv_heads), block_keys, block_dim,
        num_warps=warps, num_stages=stages, **launch,
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](
            parts, log_sums, visible, out, heads, dim, splits, block_dim, num_warps=2, **launch
        )
    return out


def splits_for(programs: int) -> int:
    wanted = ENOUGH_PROGRAMS // programs
    return 8 if wanted >= 16 else 4 if wanted >= 4 else 1


def _plan(splits: int, queries: Tensor) -> tuple[int, int, int]:
    """(keys at once, warps, stages)"""
    dim, hopper = queries.shape[-1], is_like_hopper(queries.device)
    if queries.dtype == torch.float32:
        return 16, 8, 2 if dim <= 256 else 1
    if dim > 128:
        return 32, 8, 2  # wide heads take twice the registers
    if hopper:
        return 64, 4, 3
    return 64 if splits > 1 else 32, 4, 2  # the most that sm_80 holds in registers

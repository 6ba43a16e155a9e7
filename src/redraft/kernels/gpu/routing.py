"""Chooses each position's experts, and lists each expert's positions."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Routes(NamedTuple):
    """A pair is one position with one of its experts, numbered position * top_k + choice."""

    weights: Tensor  # [positions, top_k]
    experts: Tensor  # [positions, top_k]; -1 for padding, which then costs no expert a read
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, positions]; each row is filled up to its count


@triton.jit
def _route(
    logits, bias, slots, weights, experts, scale,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    groups, members, choices = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_SIZE), tl.arange(0, BLOCK_K)
    ids = groups[:, None] * SIZE + members[None, :]
    real = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    x = tl.load(logits + row * GROUPS * SIZE + ids, real, float("-inf"))
    if bias is None:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
        ranks = x
    else:
        scores = tl.sigmoid(x)
        ranks = tl.where(real, scores + tl.load(bias + ids, real, 0), float("-inf"))
        best, best_at = tl.max(ranks, 1, return_indices=True)
        worth = best + tl.max(tl.where(members[None, :] == best_at[:, None], float("-inf"), ranks), 1)
        tied_earlier = (worth[None, :] == worth[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied_earlier).to(tl.int32), 1)
        ranks = tl.where((ahead < TOP_GROUPS)[:, None], ranks, float("-inf"))

    chosen, picked = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for choice in tl.static_range(TOP_K):
        # With a NaN nothing equals the maximum, and the pair goes to an expert that does not exist.
        winner = tl.min(tl.where(real & (ranks == tl.max(ranks)), ids, GROUPS * SIZE))
        won = real & (ids == winner)
        chosen = tl.where(choices == choice, winner, chosen)
        picked = tl.where(choices == choice, tl.sum(tl.where(won, scores, 0)), picked)
        ranks = tl.where(won, float("-inf"), ranks)
    if bias is not None and TOP_K > 1:
        picked /= tl.sum(picked) + 1e-20
    tl.store(weights + row * TOP_K + choices, picked * scale, choices < TOP_K)
    tl.store(experts + row * TOP_K + choices, tl.where(tl.load(slots + row) < 0, -1, chosen), choices < TOP_K)


@triton.jit(do_not_specialize=["positions"])
def _list_pairs(experts, counts, pairs, positions, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    for start in range(0, positions * TOP_K, BLOCK):
        candidates = start + tl.arange(0, BLOCK)
        mine = tl.load(experts + candidates, candidates < positions * TOP_K, -1) == expert
        places = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(pairs + expert * positions + places, candidates, mine & (places < positions))
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, positions))


def route(
    logits: Tensor, bias: Tensor | None, slots: Tensor, top_k: int, groups: int, top_groups: int, scale: float
) -> Routes:
    """`reference.route_sigmoid`, or without a bias `reference.route_softmax`."""
    positions, count = logits.shape
    shapes = (positions, top_k), (count,), (count, positions)
    routes = Routes(logits.new_empty(positions, top_k), *(slots.new_empty(shape) for shape in shapes))
    blocks = (triton.next_power_of_2(size) for size in (groups, count // groups, top_k))
    _route[(positions,)](
        logits, bias, slots, routes.weights, routes.experts, float(scale),
        groups, count // groups, top_groups, top_k, *blocks, num_warps=1,
    )  # fmt: skip
    _list_pairs[(count,)](routes.experts, routes.counts, routes.pairs, positions, top_k, 512)
    return routes

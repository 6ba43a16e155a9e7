"""Chooses each position's experts, and lists each expert's positions."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import launch_options, wait_for_previous_kernel

LOWEST = tl.constexpr(-(2**31))


class Routes(NamedTuple):
    """A pair is one position with one of its experts, numbered position * top_k + choice."""

    weights: Tensor  # [positions, top_k]
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, positions]; each row is filled up to its count, in an order that alters nothing
    experts: int  # in all; a shard lists only its own, so that some pairs are in no list


@triton.jit(do_not_specialize=["positions"])
def _route(
    logits, bias, slots, weights, counts, pairs, positions, scale,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    ids = lanes // BLOCK_SIZE * SIZE + lanes % BLOCK_SIZE
    real = (lanes // BLOCK_SIZE < GROUPS) & (lanes % BLOCK_SIZE < SIZE)
    shift = 0.0 if bias is None else tl.load(bias + ids, real, 0)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x = tl.load(logits + row * GROUPS * SIZE + ids, real, float("-inf"))
    wanted = tl.load(slots + row) >= 0  # padding costs no expert a read
    if bias is None:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
        ranks = x
    else:
        scores = tl.sigmoid(x)
        ranks = tl.reshape(tl.where(real, scores + shift, float("-inf")), [BLOCK_GROUPS, BLOCK_SIZE])
        ranks = tl.reshape(_in_top_groups(ranks, TOP_GROUPS), lanes.shape)

    # Integers in the same order as the ranks: a warp finds their maximum in one instruction.
    bits = ranks.to(tl.int32, bitcast=True)
    keys, choices = (
        tl.where(real, bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST),
        tl.full(lanes.shape, -1, tl.int32),
    )
    for choice in tl.static_range(TOP_K):
        won = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, 2**30))
        keys, choices = tl.where(won, LOWEST, keys), tl.where(won, choice, choices)
    chosen = real & (choices >= 0)
    places = tl.atomic_add(counts + ids, 1, chosen & wanted, sem="relaxed")
    if bias is not None and TOP_K > 1:
        scores /= tl.sum(tl.where(chosen, scores, 0)) + 1e-20
    tl.store(weights + row * TOP_K + choices, scores * scale, chosen)
    tl.store(pairs + ids * positions + places, row * TOP_K + choices, chosen & wanted)


@triton.jit
def _in_top_groups(ranks, TOP_GROUPS: tl.constexpr):
    groups, members = tl.arange(0, ranks.shape[0]), tl.arange(0, ranks.shape[1])
    best, best_at = tl.max(ranks, 1, return_indices=True)
    worth = best + tl.max(tl.where(members[None, :] == best_at[:, None], float("-inf"), ranks), 1)
    tied_earlier = (worth[None, :] == worth[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied_earlier).to(tl.int32), 1)
    return tl.where((ahead < TOP_GROUPS)[:, None], ranks, float("-inf"))


def route(
    logits: Tensor,
    bias: Tensor | None,
    slots: Tensor,
    counts: Tensor,  # zeros
    top_k: int,
    groups: int,
    top_groups: int,
    scale: float,
) -> Routes:
    """`reference.route_sigmoid`, or without a bias `reference.route_softmax`."""
    positions, experts = logits.shape
    routes = Routes(logits.new_empty(positions, top_k), counts, slots.new_empty(experts, positions), experts)
    blocks = (triton.next_power_of_2(size) for size in (groups, experts // groups))
    _route[(positions,)](
        logits, bias, slots, *routes[:3], positions, float(scale),
        groups, experts // groups, top_groups, top_k, *blocks, num_warps=1, **launch_options(logits.device),
    )  # fmt: skip
    return routes

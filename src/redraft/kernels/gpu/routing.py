"""Chooses each position's experts, and lists each expert's positions.

In a short step the norm, the router's product and the routing are fused, in two kernels. One would not do:
routing needs a program to hold a whole row, and a few rows' programs read the router's 2 MB too slowly. A
norm only scales a row, so the first kernel can multiply without it, each program taking a small square of the
router. The second takes a row: it norms it, adds up its partial logits, and routes it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import launch_options, wait_for_previous_kernel
from redraft.kernels.gpu.stream import Norms, evaluate, norm_row

LOWEST = tl.constexpr(-(2**31))
SQUARE = 64  # the side of one program's part of the router. LLaDA2.0-mini's has 128 such


class Rule(NamedTuple):
    """`reference.route_sigmoid`, or without a bias `reference.route_softmax`."""

    bias: Tensor | None
    expert_scales: Tensor | None
    scale: tl.constexpr
    normalise: tl.constexpr
    top_k: tl.constexpr
    groups: tl.constexpr
    group_size: tl.constexpr
    top_groups: tl.constexpr


class Capacity(NamedTuple):
    """`reference.bias_within_capacity`."""

    blocks: Tensor  # [positions]
    block_size: tl.constexpr  # at most, as a power of two
    experts: tl.constexpr


class Routes(NamedTuple):
    """A pair is one position with one of its experts, numbered position * top_k + choice."""

    weights: Tensor  # [positions, top_k]
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, positions]; each row is filled up to its count, in an order that alters nothing
    experts: int  # in all; a shard lists only its own, so that some pairs are in no list


@triton.jit
def _lanes(rule, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Each lane's expert, whether there is one, and its bias. Groups are padded to powers of two."""
    lanes = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    ids = lanes // BLOCK_SIZE * rule.group_size + lanes % BLOCK_SIZE
    real = (lanes // BLOCK_SIZE < rule.groups) & (lanes % BLOCK_SIZE < rule.group_size)
    return (
        ids,
        real,
        tl.zeros(ids.shape, tl.float32) if rule.bias is None else tl.load(rule.bias + ids, real, 0),
    )


@triton.jit
def _places(ranks, real, COUNT: tl.constexpr):
    """Numbers the COUNT best from 0, and gives the others -1."""
    # Integers in the same order as the ranks: a warp finds their maximum in one instruction.
    bits, lanes = ranks.to(tl.int32, bitcast=True), tl.arange(0, ranks.shape[0])
    keys, places = (
        tl.where(real, bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST),
        tl.full(lanes.shape, -1, tl.int32),
    )
    for place in range(COUNT):
        won = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, 2**30))
        keys, places = tl.where(won, LOWEST, keys), tl.where(won, place, places)
    return tl.where(real, places, -1)


@triton.jit
def _in_top_groups(ranks, TOP_GROUPS: tl.constexpr):
    groups, members = tl.arange(0, ranks.shape[0]), tl.arange(0, ranks.shape[1])
    best, best_at = tl.max(ranks, 1, return_indices=True)
    worth = best + tl.max(tl.where(members[None, :] == best_at[:, None], float("-inf"), ranks), 1)
    tied_earlier = (worth[None, :] == worth[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied_earlier).to(tl.int32), 1)
    return tl.where((ahead < TOP_GROUPS)[:, None], ranks, float("-inf"))


@triton.jit
def _choose(logits, ids, real, bias, rule, slots, lists, positions, BLOCK_GROUPS: tl.constexpr):
    row = tl.program_id(0)
    weights, counts, pairs = lists
    ranks = tl.where(real, logits, float("-inf"))
    if rule.bias is None:
        scores = tl.exp(ranks - tl.max(ranks))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
        ranks = tl.where(real, scores + bias, float("-inf"))
        if rule.top_groups < rule.groups:
            by_group = tl.reshape(ranks, [BLOCK_GROUPS, ids.shape[0] // BLOCK_GROUPS])
            ranks = tl.reshape(_in_top_groups(by_group, rule.top_groups), ids.shape)
    choices = _places(ranks, real, rule.top_k)
    chosen = choices >= 0
    listed = (
        chosen if slots is None else chosen & (tl.load(slots + row) >= 0)
    )  # padding costs no expert a read
    places = tl.atomic_add(counts + ids, 1, listed, sem="relaxed")
    if rule.normalise:
        scores /= tl.sum(tl.where(chosen, scores, 0)) + 1e-20
    if rule.expert_scales is not None:
        scores *= tl.load(rule.expert_scales + ids, real, 0)
    tl.store(weights + row * rule.top_k + choices, scores * rule.scale, chosen)
    tl.store(pairs + ids * positions + places, row * rule.top_k + choices, listed)


@triton.jit
def _within_capacity(logits, ids, real, bias, capacity, positions, EXPERTS: tl.constexpr):
    row = tl.program_id(0)
    block, before = tl.load(capacity.blocks + row), row - tl.arange(0, capacity.block_size)
    first = tl.min(tl.where(tl.load(capacity.blocks + before, before >= 0, -1) == block, before, row))
    rows = first + tl.arange(0, capacity.block_size)
    members = tl.load(capacity.blocks + rows, rows < positions, -1) == block
    theirs = tl.load(
        logits + rows[:, None] * EXPERTS + ids[None, :], members[:, None] & real[None, :], float("-inf")
    )
    best = tl.sigmoid(tl.max(theirs, 0)) + bias
    return tl.where(_places(best, real, capacity.experts) >= 0, bias, float("-inf"))


@triton.jit(do_not_specialize=["positions"])
def _route(
    logits, capacity, rule, slots, lists, positions,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    experts: tl.constexpr = rule.groups * rule.group_size
    ids, real, bias = _lanes(rule, BLOCK_GROUPS, BLOCK_SIZE)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if capacity is not None:
        bias = _within_capacity(logits, ids, real, bias, capacity, positions, experts)
    own = tl.load(logits + tl.program_id(0) * experts + ids, real, 0)
    _choose(own, ids, real, bias, rule, slots, lists, positions, BLOCK_GROUPS)


def route(
    logits: Tensor, rule: Rule, slots: Tensor | None, counts: Tensor, capacity: Capacity | None = None
) -> Routes:
    """`counts` must hold zeros. Positions whose slot is negative are left out of the lists."""
    routes = _empty_routes(len(logits), rule, counts)
    _route[(len(logits),)](
        logits, capacity, rule, slots, routes[:3], len(logits), *_lane_blocks(rule),
        num_warps=4 if capacity else 1, **launch_options(logits.device),
    )  # fmt: skip
    return routes


@triton.jit(do_not_specialize=["positions"])
def _partial_logits(
    formula, gain, router, out, positions,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, SQUARE: tl.constexpr, ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    columns = (tl.program_id(0) * SQUARE + tl.arange(0, SQUARE))[None, :]
    experts = tl.program_id(1) * SQUARE + tl.arange(0, SQUARE)
    rows = (tl.program_id(2) * ROWS + tl.arange(0, ROWS))[:, None]
    inside = columns < WIDTH
    weights = tl.load(router + experts[:, None] * WIDTH + columns, (experts < EXPERTS)[:, None] & inside, 0)
    weights *= tl.load(gain + columns, inside, 0)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x = evaluate(formula, rows, columns, (rows < positions) & inside, WIDTH)
    logits = tl.dot(x, tl.trans(weights), input_precision="ieee")
    at = (rows * tl.num_programs(0) + tl.program_id(0)) * EXPERTS + experts[None, :]
    tl.store(out + at, logits, (rows < positions) & (experts < EXPERTS)[None, :])


@triton.jit(do_not_specialize=["positions"])
def _norm_and_route(
    norms, partial_logits, logit_scale, logit_offsets, rule, slots, lists, positions,
    SLICES: tl.constexpr, BLOCK_SLICES: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    experts: tl.constexpr = rule.groups * rule.group_size
    row, slices = tl.program_id(0), tl.arange(0, BLOCK_SLICES)[:, None]
    ids, real, bias = _lanes(rule, BLOCK_GROUPS, BLOCK_SIZE)
    inverse_rms = norm_row(norms, row, DEPENDENT_LAUNCH)
    at = (row * SLICES + slices) * experts + ids[None, :]
    logits = tl.sum(tl.load(partial_logits + at, (slices < SLICES) & real[None, :], 0), 0)
    logits *= inverse_rms * logit_scale
    if logit_offsets is not None:
        logits += tl.load(logit_offsets + row * experts + ids, real, 0)
    _choose(logits, ids, real, bias, rule, slots, lists, positions, BLOCK_GROUPS)


class RouterWeights(NamedTuple):
    """Logits are `F.linear(rms_norm(x, gain), weight) * scale + offsets`."""

    gain: Tensor
    weight: Tensor
    scale: float = 1.0
    offsets: Tensor | None = None  # [positions or more, experts]


def norm_and_route(
    norms: Norms, router: RouterWeights, rule: Rule, slots: Tensor | None, counts: Tensor
) -> Routes:
    """`stream.norm`, the router's product and `route`, for a formula that `only_adds`."""
    (positions, width), experts = norms.settled.shape, len(router.weight)
    slices, launch = triton.cdiv(width, SQUARE), launch_options(counts.device)
    partial_logits = counts.new_empty(positions, slices, experts, dtype=torch.float32)
    _partial_logits[slices, triton.cdiv(experts, SQUARE), triton.cdiv(positions, 32)](
        norms.formula, router.gain, router.weight, partial_logits, positions, width, experts, SQUARE, 32,
        num_warps=8, **launch,
    )  # fmt: skip
    routes = _empty_routes(positions, rule, counts)
    _norm_and_route[(positions,)](
        norms, partial_logits, float(router.scale), router.offsets, rule, slots, routes[:3], positions,
        slices, triton.next_power_of_2(slices), *_lane_blocks(rule), num_warps=8, **launch,
    )  # fmt: skip
    return routes


def _empty_routes(positions: int, rule: Rule, counts: Tensor) -> Routes:
    weights = counts.new_empty(positions, rule.top_k.value, dtype=torch.float32)
    return Routes(weights, counts, counts.new_empty(len(counts), positions), len(counts))


def _lane_blocks(rule: Rule) -> tuple[int, int]:
    return triton.next_power_of_2(rule.groups.value), triton.next_power_of_2(rule.group_size.value)

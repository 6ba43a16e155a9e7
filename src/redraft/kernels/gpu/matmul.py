"""Matrix products that cuBLAS does not offer: for a few positions, quantised, or grouped by expert."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import (
    is_like_hopper,
    launch_options,
    prefetch,
    wait_for_previous_kernel,
)
from redraft.kernels.gpu.pointwise import activate
from redraft.kernels.gpu.product import product
from redraft.kernels.gpu.routing import Routes
from redraft.kernels.gpu.tiling import Tiling, grouped_tiling, linear_tiling
from redraft.kernels.quantization import KernelWeight

PREFETCH_BYTES = 2**24  # of one matrix, which is a third of Hopper's L2 cache


@triton.jit
def _tile(index, N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr):
    """A tile's rows of the weights and columns of the output. Gate and up rows alternate."""
    lanes = index * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        return (lanes % 2 * N + lanes // 2 % N).to(tl.int64), index * (BLOCK_N // 2) + tl.arange(
            0, BLOCK_N // 2
        )
    else:
        return (lanes % N).to(tl.int64), lanes


@triton.jit
def _glu_of_pairs(total, ACTIVATION: tl.constexpr):
    gate, up = tl.split(tl.reshape(total, [total.shape[0], total.shape[1] // 2, 2]))
    return activate(gate, ACTIVATION) * up


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, codes, scales, offsets, bias, out, rows,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, SPLITS: tl.constexpr, PREFETCH: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    x_rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    w_rows, columns = _tile(tl.program_id(1), N, BLOCK_N, ACTIVATION is not None)
    live, first = x_rows < rows, tl.program_id(2) * (K // SPLITS)
    if PREFETCH:
        prefetch(codes + (w_rows * K + first) // (1 if offsets is None else 2), PREFETCH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    total = tl.trans(product(x, x_rows, live, codes, scales, offsets, w_rows, first, K, K // SPLITS, BLOCK_K))
    if bias is not None:
        total += tl.load(bias + w_rows).to(tl.float32)[None, :] / SPLITS
    result = total if ACTIVATION is None else _glu_of_pairs(total, ACTIVATION)
    at = (x_rows[:, None] * SPLITS + tl.program_id(2)) * N + columns[None, :]
    tl.store(out + at, result, live[:, None] & (columns < N)[None, :])


def linear(
    x: Tensor,
    weight: KernelWeight,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    activation: str | None = None,
    in_parts: bool = False,
) -> Tensor:
    """`F.linear` on the dequantised weights, followed by `reference.glu` if there is an `activation`.

    `in_parts` gives [rows, parts, width] for the caller to sum, which shares a small product out wider.
    """
    codes, (rows, inner) = weight[0], x.shape
    tiling = linear_tiling(rows, len(codes), _bits(x, weight), in_parts, is_like_hopper(x.device))
    shares, spare = divmod(inner, 2 * tiling.block_k)  # less would leave nothing to overlap with loading
    splits = 1 if spare else math.gcd(tiling.splits, shares)
    width = len(codes) // (2 if activation else 1)
    out = x.new_empty(rows, splits, width, dtype=torch.float32 if in_parts else dtype)
    _linear[triton.cdiv(rows, tiling.block_m), triton.cdiv(len(codes), tiling.block_n), splits](
        x, *weight, bias, out, rows, width, inner, activation, splits, _prefetched(codes, splits),
        **_launch(tiling, x.device),
    )  # fmt: skip
    return out if in_parts else out[:, 0]


@triton.jit(do_not_specialize=["capacity"])
def _grouped(
    x, codes, scales, offsets, counts, pairs, pair_weights, out, capacity,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """One tile of one expert, for all of its pairs. An expert without pairs reads nothing."""
    expert = tl.program_id(1)
    gated: tl.constexpr = pair_weights is None
    w_rows, columns = _tile(tl.program_id(0), N, BLOCK_N, gated)
    w_rows += expert * (2 * N if gated else N)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    count = tl.load(counts + expert)
    for start in range(0, count, BLOCK_M):
        places = start + tl.arange(0, BLOCK_M)
        live = places < count
        mine = tl.load(pairs + expert * capacity + places, live, 0).to(tl.int64)
        x_rows = mine // TOP_K if gated else mine
        total = tl.trans(product(x, x_rows, live, codes, scales, offsets, w_rows, 0, K, K, BLOCK_K))
        if gated:
            result = _glu_of_pairs(total, ACTIVATION)
        else:
            result = total * tl.load(pair_weights + mine, live, 0)[:, None]
        tl.store(out + mine[:, None] * N + columns[None, :], result, live[:, None] & (columns < N)[None, :])


def experts_up(x: Tensor, weight: KernelWeight, routes: Routes, activation: str) -> Tensor:
    """The first half of `reference.mix_experts`: each pair's gated activations."""
    return _launch_grouped(x, weight, routes, None, activation)


def experts_down(x: Tensor, weight: KernelWeight, routes: Routes) -> Tensor:
    """The second half: each pair's weighted output. `add_norm` sums them."""
    return _launch_grouped(x, weight, routes, routes.weights, None)


def _launch_grouped(
    x: Tensor, weight: KernelWeight, routes: Routes, pair_weights: Tensor | None, activation: str | None
) -> Tensor:
    (experts, rows, _), (positions, top_k) = weight[0].shape, routes.weights.shape
    width, inner = rows // 2 if pair_weights is None else rows, x.shape[1]
    out = (x.new_empty if experts == routes.experts else x.new_zeros)(positions * top_k, width)
    tiling = grouped_tiling(
        positions * top_k / routes.experts, _bits(x, weight), pair_weights is None, is_like_hopper(x.device)
    )
    _grouped[triton.cdiv(rows, tiling.block_n), experts](
        x, *weight, routes.counts, routes.pairs, pair_weights, out, positions, width, inner, top_k,
        activation, **_launch(tiling, x.device),
    )  # fmt: skip
    return out


def _bits(x: Tensor, weight: KernelWeight) -> int:
    """Of a weight, unless float32 activations rule out the tensor cores."""
    _, scales, offsets = weight
    if x.dtype == torch.float32 or scales is None:
        return 8 * x.dtype.itemsize
    return 8 if offsets is None else 4


def _prefetched(codes: Tensor, splits: int) -> int:
    """Bytes of each row, as a power of two of whole cache lines."""
    lines = min(PREFETCH_BYTES // codes.shape[0], codes.shape[1] * codes.dtype.itemsize) // splits // 128
    return 64 << lines.bit_length() if lines and is_like_hopper(codes.device) else 0


def _launch(tiling: Tiling, device: torch.device) -> dict[str, int]:
    blocks = {"BLOCK_N": tiling.block_n, "BLOCK_M": tiling.block_m, "BLOCK_K": tiling.block_k}
    return blocks | {"num_warps": tiling.warps, "num_stages": tiling.stages} | launch_options(device)

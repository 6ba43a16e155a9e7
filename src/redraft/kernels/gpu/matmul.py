"""Matrix products that cuBLAS does not offer: on quantised weights, and grouped by expert.

The weights are the left operand, so that a step's few positions take the tensor cores' short side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.routing import Routes
from redraft.kernels.quantization import GROUP, Quantized


@triton.jit
def _product(
    x, x_rows, live, codes, scales, offsets, w_rows,
    K: tl.constexpr, GROUP: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[BLOCK_N, BLOCK_M]: the weights' `w_rows` times `x_rows` of x."""
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    dtype: tl.constexpr = x.dtype.element_ty
    x += x_rows[None, :] * K
    for start in range(0, K, BLOCK_K):
        if offsets is None:
            inner = start + tl.arange(0, BLOCK_K)
            w = tl.load(codes + w_rows[:, None] * K + inner[None, :], (inner < K)[None, :], 0.0)
            xs = tl.load(x + inner[:, None], (inner < K)[:, None] & live[None, :], 0)
            total = tl.dot(w.to(dtype), xs, total, input_precision="ieee")
        else:
            octets = start // 2 + tl.arange(0, BLOCK_K // 2)
            groups = start // GROUP + tl.arange(0, BLOCK_K // GROUP)
            packed = tl.load(
                codes + w_rows[:, None] * (K // 2) + octets[None, :], (octets < K // 2)[None, :], 0
            )
            packed = tl.reshape(packed, [BLOCK_N, BLOCK_K // GROUP, GROUP // 2])
            at, inside = w_rows[:, None] * (K // GROUP) + groups[None, :], (groups < K // GROUP)[None, :]
            scale = tl.load(scales + at, inside, 0).to(tl.float32)[:, :, None]
            offset = tl.load(offsets + at, inside, 0).to(tl.float32)[:, :, None]
            for half in tl.static_range(2):
                # As the low bits of 2**23: converting integers is slower than reading them from memory.
                bits = ((packed >> (4 * half)) & 15).to(tl.int32) | 0x4B000000
                w = ((bits.to(tl.float32, bitcast=True) - 8388608.0) * scale + offset).to(dtype)
                inner = (octets // (GROUP // 2) * 2 + half) * (GROUP // 2) + octets % (GROUP // 2)
                xs = tl.load(x + inner[:, None], (octets < K // 2)[:, None] & live[None, :], 0)
                total = tl.dot(tl.reshape(w, [BLOCK_N, BLOCK_K // 2]), xs, total, input_precision="ieee")
    if offsets is None and scales is not None:
        total *= tl.load(scales + w_rows)[:, None]
    return total


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, codes, scales, offsets, bias, out, rows,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    x_rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    live, w_rows = x_rows < rows, columns % N
    total = _product(
        x, x_rows, live, codes, scales, offsets, w_rows.to(tl.int64), K, GROUP, BLOCK_N, BLOCK_M, BLOCK_K
    )
    if bias is not None:
        total += tl.load(bias + w_rows).to(tl.float32)[:, None]
    tl.store(out + x_rows[None, :] * N + columns[:, None], total, live[None, :] & (columns < N)[:, None])


def linear(x: Tensor, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`F.linear` on `weight.dequantize()`."""
    (rows, inner), width = x.shape, len(weight.codes)
    out = x.new_empty(rows, width, dtype=dtype)
    block_m = 32 if rows <= 32 else 64
    # Narrow tiles, where wide ones would leave most of the card without work.
    block_n = 64 if triton.cdiv(rows, block_m) * width >= 64 * 128 else 32
    _linear[triton.cdiv(rows, block_m), triton.cdiv(width, block_n)](
        x, *weight, bias, out, rows, width, inner, GROUP, block_n, block_m, **_pipeline(x, weight)
    )
    return out


@triton.jit(do_not_specialize=["capacity"])
def _grouped(
    x, codes, scales, offsets, counts, pairs, pair_weights, out, capacity,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of one expert, for all of its pairs. An expert without pairs reads nothing."""
    expert, lanes = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    gated: tl.constexpr = pair_weights is None
    if gated:
        # Gate and up rows alternate, so one pass over x gives both.
        w_rows = (expert.to(tl.int64) * 2 + lanes % 2) * N + lanes // 2 % N
        columns = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    else:
        w_rows, columns = expert.to(tl.int64) * N + lanes % N, lanes
    count = tl.load(counts + expert)
    for start in range(0, count, BLOCK_M):
        places = start + tl.arange(0, BLOCK_M)
        live = places < count
        mine = tl.load(pairs + expert * capacity + places, live, 0).to(tl.int64)
        x_rows = mine // TOP_K if gated else mine
        total = tl.trans(
            _product(x, x_rows, live, codes, scales, offsets, w_rows, K, GROUP, BLOCK_N, BLOCK_M, BLOCK_K)
        )
        if gated:
            gate, up = tl.split(tl.reshape(total, [BLOCK_M, BLOCK_N // 2, 2]))
            result = gate * tl.sigmoid(gate) * up
        else:
            result = total * tl.load(pair_weights + mine, live, 0)[:, None]
        tl.store(out + mine[:, None] * N + columns[None, :], result, live[:, None] & (columns < N)[None, :])


def experts_up(x: Tensor, weight: Tensor | Quantized, routes: Routes) -> Tensor:
    """The first half of `reference.mix_experts`: each pair's SwiGLU activations."""
    return _launch_grouped(x, weight, routes, None)


def experts_down(x: Tensor, weight: Tensor | Quantized, routes: Routes) -> Tensor:
    """The second half: each pair's weighted output. `add_norm` sums them."""
    return _launch_grouped(x, weight, routes, routes.weights)


def _launch_grouped(
    x: Tensor, weight: Tensor | Quantized, routes: Routes, pair_weights: Tensor | None
) -> Tensor:
    parts = weight if isinstance(weight, Quantized) else (weight, None, None)
    (experts, rows, _), (positions, top_k) = parts[0].shape, routes.weights.shape
    width = rows // 2 if pair_weights is None else rows
    out = x.new_empty(positions * top_k, width)
    block_m, pipeline = 16, _pipeline(x, weight)
    if positions * top_k > 4 * experts:
        block_m, pipeline["num_warps"] = 64, 8  # four warps would spill on sm_80
    _grouped[triton.cdiv(rows, 64), experts](
        x, *parts, routes.counts, routes.pairs, pair_weights, out, positions,
        width, x.shape[1], top_k, GROUP, 64, block_m, **pipeline,
    )  # fmt: skip
    return out


def _pipeline(x: Tensor, weight: Tensor | Quantized) -> dict[str, int]:
    """Deep enough to keep memory busy, within the 99 KB of shared memory that consumer cards have."""
    if x.dtype == torch.float32:
        int4 = isinstance(weight, Quantized) and weight.offsets is not None
        return {"BLOCK_K": GROUP if int4 else 32, "num_warps": 8, "num_stages": 2}
    return {"BLOCK_K": 128, "num_warps": 4, "num_stages": 3}

"""The small ops between matrix products, fused so that each costs one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import launch_options, wait_for_previous_kernel


@triton.jit(do_not_specialize=["mask_id"])
def _embed(table, tokens, beliefs, out, mask_id, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    token = tl.load(table + tl.load(tokens + row).to(tl.int64) * WIDTH + columns, inside, 0).to(tl.float32)
    belief = tl.load(beliefs + row)
    if (belief > 0) & (belief < 1):
        mask = tl.load(table + mask_id.to(tl.int64) * WIDTH + columns, inside, 0).to(tl.float32)
        norm = belief * tl.sqrt(tl.sum(token * token)) + (1 - belief) * tl.sqrt(tl.sum(mask * mask))
        mixed = belief * token + (1 - belief) * mask
        token = mixed * norm / (tl.sqrt(tl.sum(mixed * mixed)) + 1e-6)
    tl.store(out + row * WIDTH + columns, token * scale, inside)


def embed(table: Tensor, tokens: Tensor, beliefs: Tensor, mask_id: int, scale: float) -> Tensor:
    """`reference.hybrid_embedding` times `scale`, given that a position of belief 0 holds the mask token."""
    width = table.shape[1]
    out = table.new_empty(len(tokens), width, dtype=torch.float32)
    _embed[(len(tokens),)](
        table, tokens, beliefs, out, mask_id, scale, width, triton.next_power_of_2(width), num_warps=8
    )
    return out


@triton.jit
def _add_norm(
    residual, update, routed, weight, out, out_float32, eps,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, row * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x = tl.load(residual + at, inside, 0)
    for part in tl.static_range(PARTS):
        x += tl.load(update + (row * PARTS + part) * WIDTH + columns, inside, 0).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        x += tl.load(routed + (row * TOP_K + choice) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(residual + at, x, inside)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    tl.store(out + at, normed, inside)
    if out_float32 is not None:
        tl.store(out_float32 + at, normed, inside)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    routed: Tensor | None,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    out_float32: Tensor | None = None,
) -> Tensor:
    """Adds each row's parts of `update` and `routed` to `residual` in place, then `reference.rms_norm`."""
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    parts, top_k = (0 if each is None else each.numel() // residual.numel() for each in (update, routed))
    _add_norm[(rows,)](
        residual, update, routed, weight, out, out_float32, eps, width, parts, top_k,
        triton.next_power_of_2(width), num_warps=8, **launch_options(out.device),
    )  # fmt: skip
    return out


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 * sqrt(2 / pi)


@triton.jit
def _glu(gate_up, out, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, ACTIVATION) * up, inside)


def glu(gate_up: Tensor, activation: str) -> Tensor:
    """`reference.glu`."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _glu[rows, triton.cdiv(width, 1024)](gate_up, out, activation, width, 1024)
    return out


@triton.jit
def _rotate_and_store(
    qkv, q_weight, k_weight, cos, sin, slots, queries, keys, values, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside, rotates = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM), dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM
    raw = tl.load(source + dims, inside, 0).to(tl.float32)
    x, partner = raw, tl.load(source + partners, inside & rotates, 0).to(tl.float32)
    if q_weight is not None:
        scale = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / DIM + eps)
        x *= scale * _either(is_query, q_weight, k_weight, dims, dims < DIM)
        partner *= scale * _either(is_query, q_weight, k_weight, partners, rotates)
    angle = row * 2 * HALF + dims
    x = x * tl.load(cos + angle, rotates, 1) + partner * tl.load(sin + angle, rotates, 0)

    tl.store(queries + (row * HEADS + heads) * DIM + dims, x, inside & is_query)
    kept, at = inside & (slot >= 0), (slot * KV_HEADS + heads - HEADS) * DIM + dims
    tl.store(keys + at, x, kept & (heads >= HEADS) & (heads < HEADS + KV_HEADS))
    tl.store(values + at - KV_HEADS * DIM, raw, kept & is_value)


@triton.jit
def _either(condition, first, second, at, inside):
    return tl.where(condition, tl.load(first + at, inside, 0), tl.load(second + at, inside, 0))


def rotate_and_store(
    qkv: Tensor,
    norms: Sequence[Tensor],  # the queries' and the keys', or none
    eps: float,
    rotation: tuple[Tensor, Tensor],
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """`reference.rms_norm` and `reference.rotate` on queries and keys. Keys and values go to their slots."""
    _, kv_heads, dim = keys.shape
    all_heads = qkv.shape[1] // dim
    queries = keys.new_empty(len(qkv), all_heads - 2 * kv_heads, dim)
    _rotate_and_store[len(qkv), triton.cdiv(all_heads, 8)](
        qkv, *(norms or (None, None)), *rotation, slots, queries, keys, values, eps,
        queries.shape[1], kv_heads, dim, rotation[0].shape[-1] // 2, 8, triton.next_power_of_2(dim),
        **launch_options(qkv.device),
    )  # fmt: skip
    return queries

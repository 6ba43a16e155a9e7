"""The embedding, and all that lies between attention's projection and attention itself."""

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
def _rotate_and_store(
    qkv, q_weight, k_weight, cos, sin, query_gain, slots, queries, keys, values, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    VALUE_NORM: tl.constexpr, VALUES_FROM_KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    if slot < 0:
        return
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside, rotates = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM), dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)

    if VALUES_FROM_KEYS:
        source = qkv + (row * (HEADS + KV_HEADS) + tl.where(is_value, heads - KV_HEADS, heads)) * DIM
    else:
        source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM
    raw = tl.load(source + dims, inside, 0).to(tl.float32)
    x, partner = raw, tl.load(source + partners, inside & rotates, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / DIM + eps)
    if q_weight is not None:
        x *= scale * _either(is_query, q_weight, k_weight, dims, dims < DIM)
        partner *= scale * _either(is_query, q_weight, k_weight, partners, rotates)
    angle = row * 2 * HALF + dims
    x = x * tl.load(cos + angle, rotates, 1) + partner * tl.load(sin + angle, rotates, 0)

    q = x if query_gain is None else x * tl.load(query_gain + row)
    tl.store(queries + (row * HEADS + heads) * DIM + dims, q, inside & is_query)
    at = (slot * KV_HEADS + heads - HEADS) * DIM + dims
    tl.store(keys + at, x, inside & (heads >= HEADS) & (heads < HEADS + KV_HEADS))
    tl.store(values + at - KV_HEADS * DIM, raw * scale if VALUE_NORM else raw, inside & is_value)


@triton.jit
def _either(condition, first, second, at, inside):
    return tl.where(condition, tl.load(first + at, inside, 0), tl.load(second + at, inside, 0))


def rotate_and_store(
    qkv: Tensor,
    norms: Sequence[Tensor],  # the queries' and the keys', or none
    eps: float,
    rotation: tuple[Tensor, Tensor, Tensor | None],  # cosines, sines, and a gain for the queries
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    value_norm: bool = False,
    values_from_keys: bool = False,
) -> Tensor:
    """`reference.rms_norm` and `reference.rotate` on queries and keys. Keys and values go to their slots."""
    _, kv_heads, dim = keys.shape
    all_heads = qkv.shape[1] // dim + kv_heads * values_from_keys
    block_dim = triton.next_power_of_2(dim)
    block_heads = min(max(1024 // block_dim, 1), 16)
    queries = keys.new_empty(len(qkv), all_heads - 2 * kv_heads, dim)
    _rotate_and_store[len(qkv), triton.cdiv(all_heads, block_heads)](
        qkv, *(norms or (None, None)), *rotation, slots, queries, keys, values, eps,
        queries.shape[1], kv_heads, dim, rotation[0].shape[-1] // 2, value_norm, values_from_keys,
        block_heads, block_dim, **launch_options(qkv.device),
    )  # fmt: skip
    return queries

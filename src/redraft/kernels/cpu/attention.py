"""Attention for a whole batch in one call, as two products of the register tile.

One layer's pool is [pages, kv_heads, 2, PAGE, width], in float32 or bfloat16, where `width` is head_dim
rounded up to PANEL. Both halves are cut into panels, so that the tile reads each straight through: the keys
as [PAGE / PANEL, width, PANEL], and the values as [width / PANEL, PAGE, PANEL].
"""

import numba
import numpy as np

from redraft.kernels import PAGE
from redraft.kernels.cpu.pointwise import inverse_rms, normalise, rotate
from redraft.kernels.cpu.simd import (
    LANES,
    exp,
    kernel,
    largest,
    load,
    loop,
    maximum,
    parallel_kernel,
    splat,
    store,
    stored_as,
)
from redraft.kernels.cpu.tile import PANEL, ROWS, float_tile

PAGES_AHEAD = 2


@parallel_kernel
def attend(
    qkv, heads, dim, query_scale, window, norms, rotation,
    pool, page_table, slots, block_starts, visible, ancestors, tiles, threads,
):  # fmt: skip
    """Norms, rotates and stores the fed positions' keys and values, then gives [positions, heads * dim].

    `window` is 0 if there is none. `norms` is (the queries' gain, the keys', whether values are normed, eps),
    and `rotation` a `Rotation`, flattened. An absent gain is empty.
    See `Span` for `block_starts`, `visible` and `ancestors`, and `packing.tiles_of` for `tiles`.
    """
    kv_heads = pool.shape[1]
    group = heads // kv_heads
    queries = np.empty((kv_heads, len(qkv), group, dim), np.float32)
    out = np.empty((len(qkv), kv_heads * group * dim), np.float32)
    first_keys, scale = _first_keys(block_starts, window), query_scale / np.sqrt(dim)
    for thread in numba.prange(threads):
        _rotate_and_store(qkv, scale, norms, rotation, slots, thread, threads, queries, pool)
    for thread in numba.prange(threads):
        _attend_tiles(queries, pool, page_table, first_keys, visible, ancestors, tiles, thread, threads, out)
    return out


@numba.njit
def _first_keys(block_starts, window):
    """The earliest position that each row sees."""
    first_keys = np.empty(len(block_starts), np.int64)
    for row in range(len(block_starts)):
        first_keys[row] = max(block_starts[row] - window + 1, 0) if window else 0
    return first_keys


@loop
def _start(pool, page, kv_head, half):
    """Of a page's keys (half 0) or values (1), in the flat pool."""
    return ((page * pool.shape[1] + kv_head) * 2 + half) * PAGE * pool.shape[4]


@loop
def _key_at(pool, slot, kv_head):
    """Its elements lie PANEL apart."""
    return (
        _start(pool, slot // PAGE, kv_head, 0) + slot % PAGE // PANEL * pool.shape[4] * PANEL + slot % PANEL
    )


@loop
def _value_at(pool, slot, kv_head, column):
    """PANEL elements, from a `column` that is a multiple of it."""
    return _start(pool, slot // PAGE, kv_head, 1) + column * PAGE + slot % PAGE * PANEL


@numba.njit(error_model="numpy")
def _rotate_and_store(qkv, query_scale, norms, rotation, slots, thread, threads, queries, pool):
    """One thread's share of the pairs of a position and a KV head."""
    kv_heads, positions, _, dim = queries.shape
    heads, flat = qkv.reshape(positions, qkv.shape[1] // dim, dim), pool.reshape(-1)
    scratch = np.empty((2, dim), np.float32)
    for item in range(
        positions * kv_heads * thread // threads, positions * kv_heads * (thread + 1) // threads
    ):
        row, kv_head = item // kv_heads, item % kv_heads
        _store(heads, row, kv_head, query_scale, norms, rotation, slots, scratch, queries, pool, flat)


@loop
def _store(heads, row, kv_head, query_scale, norms, rotation, slots, scratch, queries, pool, flat):
    kv_heads, _, group, dim = queries.shape
    query_gain, key_gain, norms_values, eps = norms
    cos, sin, position_gains = rotation
    if len(position_gains):
        query_scale *= position_gains[row]
    normed, key = scratch[0], scratch[1]
    for member in range(group + 1):
        is_key = member == group
        x = heads[row, group * kv_heads + kv_head if is_key else kv_head * group + member]
        if len(key_gain):
            normalise(x, key_gain if is_key else query_gain, eps, normed)
            x = normed
        scale = np.float32(1 if is_key else query_scale)
        rotate(x, cos[row], sin[row], scale, key if is_key else queries[kv_head, row, member])
    stored = flat[_key_at(pool, slots[row], kv_head) :]
    for at in range(dim):
        stored[at * PANEL] = stored_as(pool, key[at])
    value = heads[row, heads.shape[1] - kv_heads + kv_head]  # the last heads, which may be the keys'
    scale = inverse_rms(value, eps) if norms_values else np.float32(1)
    for column in range(0, dim, PANEL):
        part, stored = value[column:], flat[_value_at(pool, slots[row], kv_head, column) :]
        for at in range(min(PANEL, dim - column)):
            stored[at] = stored_as(pool, part[at] * scale)


@numba.njit(error_model="numpy")
def _attend_tiles(queries, pool, page_table, first_keys, visible, ancestors, tiles, thread, threads, out):
    """One thread's share of the pairs of a tile and a KV head."""
    kv_heads, _, group, _ = queries.shape
    most_queries = longest = 0
    for tile in range(len(tiles)):
        most_queries, longest = max(most_queries, tiles[tile, 1] * group), max(longest, tiles[tile, 3])
    scores = np.empty((most_queries, (longest // PAGE + 1) * PAGE), np.float32)
    mixed, totals = np.empty((most_queries, pool.shape[4]), np.float32), np.empty(most_queries, np.float32)
    for item in range(thread, len(tiles) * kv_heads, threads):
        tile, kv_head = tiles[item // kv_heads], item % kv_heads
        _attend_tile(
            queries,
            pool,
            page_table,
            first_keys,
            visible,
            ancestors,
            tile,
            kv_head,
            scores,
            mixed,
            totals,
            out,
        )


@loop
def _attend_tile(
    queries, pool, page_table, first_keys, visible, ancestors, tile, kv_head, scores, mixed, totals, out
):
    _, positions, group, dim = queries.shape
    first, count, skipped = tile[0], tile[1] * group, tile[3]
    for row in range(first, first + tile[1]):
        skipped = min(skipped, first_keys[row], visible[row])
    skipped -= skipped % PAGE  # the pages behind every row's window. Keys are counted from there
    pages, length = page_table[tile[2] + skipped // PAGE : tile[2] - (-tile[3] // PAGE)], tile[3] - skipped
    stride, width = scores.shape[1], mixed.shape[1]

    opening = (kv_head * positions + first) * group * dim
    for key in range(0, length, PANEL):
        keys = _key_at(pool, pages[key // PAGE] * PAGE + key % PAGE, kv_head)
        ahead = pool, _coming(pool, pages, kv_head, key // PAGE) + key % PAGE * width, PANEL
        for query in range(0, count, ROWS):
            x, own = (queries, opening + query * dim, dim), (scores, query * stride + key, stride)
            float_tile(min(ROWS, count - query), dim, x, (pool, keys, PANEL), own, ahead, False)

    for query in range(count):
        row = first + query // group
        totals[query] = _weigh(
            scores[query], length, first_keys[row] - skipped, visible[row] - skipped, ancestors[row]
        )

    for key in range(0, length, PAGE):
        for column in range(0, dim, PANEL):
            values = pool, _value_at(pool, pages[key // PAGE] * PAGE, kv_head, column), PANEL
            ahead = pool, _coming(pool, pages, kv_head, len(pages) + key // PAGE) + column * PAGE, PANEL
            for query in range(0, count, ROWS):
                x, own = (scores, query * stride + key, stride), (mixed, query * width + column, width)
                float_tile(min(ROWS, count - query), min(PAGE, length - key), x, values, own, ahead, key > 0)

    for query in range(count):
        head = out[first + query // group, (kv_head * group + query % group) * dim :]
        for at in range(dim):
            head[at] = mixed[query, at] / totals[query]


@loop
def _coming(pool, pages, kv_head, turn):
    """What to fetch meanwhile: a head's keys, then its values, then the next head's keys."""
    half, page = divmod(turn + PAGES_AHEAD, len(pages))
    return _start(pool, pages[page], kv_head, half)


@loop
def _weigh(scores, length, first_key, visible, ancestors):
    """Turns a query's scores into its softmax's numerators, and returns their sum."""
    stop = -(-length // LANES) * LANES
    for at in range(min(first_key, visible)):
        scores[at] = -np.inf
    for _ in range(first_key - visible):  # a branch that is deeper than the window loses its first nodes
        ancestors &= ancestors - 1
    for at in range(visible, stop):
        if not ancestors & 1:
            scores[at] = -np.inf
        ancestors >>= 1
    peaks = splat(-np.inf)
    for at in range(0, stop, LANES):
        peaks = maximum(peaks, load(scores, at))
    peak = splat(largest(peaks))
    for at in range(0, stop, LANES):
        store(scores, at, exp(load(scores, at) - peak))
    total = 0.0  # in float64, so that it does not matter which lane a key falls in
    for at in range(stop):
        total += scores[at]
    return total


@kernel
def copy_slots(pools, dim, sources, targets):
    """In order, in every layer's pool."""
    for layer in range(len(pools)):
        _copy_in_layer(pools[layer], pools[layer].reshape(-1), dim, sources, targets)


@loop
def _copy_in_layer(pool, flat, dim, sources, targets):
    for kv_head in range(pool.shape[1]):
        for index in range(len(sources)):
            source, target = sources[index], targets[index]
            old, new = flat[_key_at(pool, source, kv_head) :], flat[_key_at(pool, target, kv_head) :]
            for at in range(dim):
                new[at * PANEL] = old[at * PANEL]
            for column in range(0, dim, PANEL):
                old = flat[_value_at(pool, source, kv_head, column) :]
                new = flat[_value_at(pool, target, kv_head, column) :]
                for at in range(PANEL):
                    new[at] = old[at]

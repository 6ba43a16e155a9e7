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

PAGES_AHEAD = 4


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
    by_head, flat = qkv.reshape(len(qkv), qkv.shape[1] // dim, dim), pool.reshape(-1)
    first_keys, scale = _first_keys(block_starts, window), query_scale / np.sqrt(dim)
    shares = _share_out(tiles, first_keys, kv_heads, threads)
    # Where no tile needs another's keys, each stores its own, in pages that it is about to read anyway.
    apart = _one_tile_a_span(tiles)
    if not apart:
        for thread in numba.prange(threads):
            storing = by_head, scale, norms, rotation, slots, np.empty((2, dim), np.float32), flat
            # Head by head, since neighbouring positions' keys share cache lines, which threads must not.
            first, stop = (
                kv_heads * len(qkv) * thread // threads,
                kv_heads * len(qkv) * (thread + 1) // threads,
            )
            _rotate_and_store(np.int64(first), np.int64(stop), storing, queries, pool)
    for thread in numba.prange(threads):
        _attend_share(
            apart, by_head, scale, norms, rotation, slots, queries, pool, flat, page_table,
            first_keys, visible, ancestors, tiles, shares[thread], shares[thread + 1], out,
        )  # fmt: skip
    return out


@numba.njit
def _first_keys(block_starts, window):
    """The earliest position that each row sees."""
    first_keys = np.empty(len(block_starts), np.int64)
    for row in range(len(block_starts)):
        first_keys[row] = max(block_starts[row] - window + 1, 0) if window else 0
    return first_keys


@loop
def _one_tile_a_span(tiles):
    for tile in range(1, len(tiles)):  # noqa: SIM110 (Numba has no generators)
        if tiles[tile, 2] == tiles[tile - 1, 2]:
            return False
    return True


@numba.njit
def _share_out(tiles, first_keys, kv_heads, threads):
    """Where each thread's items begin, for equal work. An item is a head's tile, counted head by head."""
    costs, total = np.empty(len(tiles), np.int64), 0
    for tile in range(len(tiles)):
        costs[tile] = (tiles[tile, 1] + 1) * (tiles[tile, 3] - first_keys[tiles[tile, 0]] + PAGE)
        total += costs[tile] * kv_heads
    shares, done, thread = np.empty(threads + 1, np.int64), 0, 0
    for item in range(kv_heads * len(tiles)):
        cost = costs[item % len(tiles)]
        while thread < threads and (done + cost // 2) * threads >= total * thread:
            shares[thread], thread = item, thread + 1
        done += cost
    shares[thread:] = kv_heads * len(tiles)
    return shares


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


@loop
def _rotate_and_store(first, stop, storing, queries, pool):
    """Of the pairs of a KV head and a position, numbered kv_head * positions + position."""
    for pair in range(first, stop):
        _store(pair % queries.shape[1], pair // queries.shape[1], storing, queries, pool)


@loop
def _store(row, kv_head, storing, queries, pool):
    heads, query_scale, norms, rotation, slots, scratch, flat = storing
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
def _attend_share(
    apart, by_head, query_scale, norms, rotation, slots, queries, pool, flat, page_table,
    first_keys, visible, ancestors, tiles, first_item, stop_item, out,
):  # fmt: skip
    """One thread's items. All is allocated here, since counting references in the loop would cost it dear."""
    group, most_queries, longest = queries.shape[2], 0, 0
    for tile in range(len(tiles)):
        most_queries, longest = max(most_queries, tiles[tile, 1] * group), max(longest, tiles[tile, 3])
    scores = np.empty((most_queries, (longest // PAGE + 1) * PAGE), np.float32)
    mixed, totals = np.empty((most_queries, pool.shape[4]), np.float32), np.empty(most_queries, np.float32)
    storing = by_head, query_scale, norms, rotation, slots, np.empty((2, queries.shape[3]), np.float32), flat
    seen, room = (page_table, first_keys, visible, ancestors), (scores, mixed, totals)
    _attend_items(first_item, stop_item, tiles, apart, storing, queries, pool, seen, room, out)


@loop
def _attend_items(first_item, stop_item, tiles, apart, storing, queries, pool, seen, room, out):
    for item in range(first_item, stop_item):
        tile, kv_head = tiles[item % len(tiles)], item // len(tiles)
        if apart:
            first = kv_head * queries.shape[1] + tile[0]
            _rotate_and_store(first, first + tile[1], storing, queries, pool)
        following = min(item + 1, stop_item - 1)
        next_tile, next_head = tiles[following % len(tiles)], following // len(tiles)
        _attend_tile(tile, kv_head, next_tile, next_head, queries, pool, seen, room, out)


@loop
def _pages_seen(tile, page_table, first_keys, visible):
    """The tile's pages, less those behind every row's window, and how many positions those held."""
    skipped = tile[3]
    for row in range(tile[0], tile[0] + tile[1]):
        skipped = min(skipped, first_keys[row], visible[row])
    return page_table[tile[2] + skipped // PAGE : tile[2] - (-tile[3] // PAGE)], skipped - skipped % PAGE


@loop
def _attend_tile(tile, kv_head, next_tile, next_head, queries, pool, seen, room, out):
    (_, positions, group, dim), (scores, mixed, totals) = queries.shape, room
    page_table, first_keys, visible, ancestors = seen
    pages, skipped = _pages_seen(tile, page_table, first_keys, visible)
    first, count, length = tile[0], tile[1] * group, tile[3] - skipped  # keys are counted from `skipped`
    reading = pages, kv_head, _pages_seen(next_tile, page_table, first_keys, visible)[0], next_head
    stride, width = scores.shape[1], mixed.shape[1]

    opening = (kv_head * positions + first) * group * dim
    for key in range(0, length, PANEL):
        keys = _key_at(pool, pages[key // PAGE] * PAGE + key % PAGE, kv_head)
        ahead = pool, _coming(pool, reading, key // PAGE) + key % PAGE * width, PANEL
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
            ahead = pool, _coming(pool, reading, len(pages) + key // PAGE) + column * PAGE, PANEL
            for query in range(0, count, ROWS):
                x, own = (scores, query * stride + key, stride), (mixed, query * width + column, width)
                float_tile(min(ROWS, count - query), min(PAGE, length - key), x, values, own, ahead, key > 0)

    for query in range(count):
        head = out[first + query // group, (kv_head * group + query % group) * dim :]
        own, total = mixed[query], totals[query]
        for at in range(dim):
            head[at] = own[at] / total


@loop
def _coming(pool, reading, turn):
    """What to fetch meanwhile: an item's keys, then its values, then those of the thread's next item."""
    pages, kv_head, next_pages, next_head = reading
    turn += PAGES_AHEAD
    if turn >= 2 * len(pages):
        turn, pages, kv_head = min(turn - 2 * len(pages), 2 * len(next_pages) - 1), next_pages, next_head
    half = int(turn >= len(pages))
    return _start(pool, pages[turn - half * len(pages)], kv_head, half)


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

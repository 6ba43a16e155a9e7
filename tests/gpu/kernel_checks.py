"""Each Triton kernel against its reference, on a GPU or under Triton's interpreter. Needs no pytest."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F

from redraft.checkpoint.shapes import LLADA_8B
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.spans import Span, with_tree
from redraft.decoding.tree import MOST_NODES, DraftTree
from redraft.kernels import reference, sampling
from redraft.kernels.gpu import attention, matmul, pointwise, reduce, routing, tiling
from redraft.kernels.gpu.dependent_launch import is_like_hopper
from redraft.kernels.quantization import quantize
from redraft.runner.kv_cache import KVPool
from redraft.runner.packing import tiles_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter cannot multiply bfloat16, so there float16 takes the 16-bit tile sizes through their paces.
DTYPES = [torch.float32, torch.bfloat16 if DEVICE.type == "cuda" else torch.float16]
MODES = ["int8", "int4"] + ["fp8"] * (DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9))


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_near(ours, expected, dtype=torch.float32):
    tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(
        ours.float(), expected.float(), atol=tolerance * expected.abs().max().item(), rtol=0
    )


def embedding(dtype):
    table, tokens = randn(20, 48, dtype=dtype), ints([3, 1, 7, 19])
    beliefs = torch.tensor([1, 0, 0.3, 0.9], device=DEVICE)
    expected = reference.hybrid_embedding(table[tokens].float(), table[1].float(), beliefs)
    assert_near(pointwise.embed(table, tokens, beliefs, 1, 3.0), 3 * expected)


def add_norm(dtype):
    x, update, routed, weight = randn(3, 48), randn(3, 48, dtype=dtype), randn(6, 48, dtype=dtype), randn(48)
    total, exact = x + update + routed.float().view(3, 2, 48).sum(dim=1), torch.empty_like(x)
    normed = pointwise.add_norm(x, update, routed, weight, 0.1, dtype, exact)
    assert_near(x, total)
    assert_near(exact, reference.rms_norm(total, weight, 0.1))
    assert_near(normed, exact, dtype)


def glu(dtype, activation):
    gate_up = randn(2, 2 * 1100, dtype=dtype)
    assert_near(pointwise.glu(gate_up, activation), reference.glu(gate_up.float(), activation), dtype)


def rotate_and_store(dtype, dim, half, normed):
    qkv, angles, norms = randn(3, 10, dim, dtype=dtype), randn(3, 1, 2 * half), (randn(dim), randn(dim))
    rotation, (keys, values) = (
        (angles.cos(), angles.sin()),
        torch.zeros(2, 6, 2, dim, dtype=dtype, device=DEVICE),
    )
    queries = pointwise.rotate_and_store(
        qkv.flatten(1), norms if normed else [], 0.1, rotation, ints([4, -1, 1]), keys, values
    )
    q, k, v = qkv.float().split([6, 2, 2], dim=1)
    q, k = (
        reference.rms_norm(x, weight, 0.1) if normed else x for x, weight in zip((q, k), norms, strict=True)
    )
    assert_near(queries, reference.rotate(q, *rotation), dtype)
    assert_near(keys[[4, 1]], reference.rotate(k, *rotation)[[0, 2]], dtype)
    assert_near(values[[4, 1]], v[[0, 2]])
    assert not keys[[0, 2, 3, 5]].any() and not values[[0, 2, 3, 5]].any()


def attend(dtype, heads, kv_heads, dim, spare_tiles, window=None):
    """A span deep in a long canvas, a block-causal one, and a full draft tree. Unwritten slots hold NaN."""
    tree = DraftTree()
    for node in range(MOST_NODES):
        tree.add(node // 2 - 1, 0, 0)
    spans = [
        Span(140, 145, np.full(5, 150), None),
        Span(0, 12, np.arange(12) // 4 * 4 + 4, None, grid=BlockGrid(4, 0)),
        with_tree(Span(9, 10, np.array([10]), None, grid=CAUSAL), tree),
    ]
    pages, fed = [[5, 1, 2, 4, 3], [0], [6, 8]], 18 + MOST_NODES
    config = replace(LLADA_8B, layers=1, kv_heads=kv_heads, head_dim=dim)
    pool = KVPool(config.with_layers(lambda _, spec: replace(spec, window=window)), 288, DEVICE, dtype)
    pool.layers[0].fill_(torch.nan)[:, 32:201].normal_()
    q, k, v = (randn(fed, count, dim, dtype=dtype) for count in (heads, kv_heads, kv_heads))
    expected = pool.for_step(spans, pages)[0](q / 2, k, v, window)

    tiles = tiles_of(spans, pages, attention.tile_positions(heads, kv_heads))[:, :3].tolist()
    by_row = [np.hstack([(span.block_starts(), span.visible, span.ancestors()) for span in spans]), [[0]] * 3]
    operands = map(ints, (np.concatenate(pages), tiles + [[0, 0, 0]] * spare_tiles, *np.hstack(by_row)))
    mixed = attention.attend(F.pad(q, (0, 0, 0, 0, 0, 1)), *pool.layers[0], *operands, window, 0.5)
    assert_near(mixed[:fed], expected, dtype)


def routed(logits, bias, slots, *settings):
    return routing.route(logits, bias, slots, slots.new_zeros(logits.shape[1]), *settings)


def encoded(weight, mode):
    """The weight as the kernels take it, and as the reference does."""
    if mode is None:
        return (weight, None, None), weight.float()
    return (codes := quantize(weight, mode)), codes.dequantize()


def route(experts, top_k, groups):
    logits, slots = randn(5, experts), ints([0, 1, 2, 3, -1])
    bias = randn(experts) - 2 if groups else None  # negative ranks must still beat dropped groups
    if groups:
        routes = routed(logits, bias, slots, top_k, groups, 2, 2.5)
        weights, chosen = reference.route_sigmoid(logits, bias, top_k, groups, 2, 2.5)
    else:
        routes = routed(logits, None, slots, top_k, 1, 1, 1)
        weights, chosen = reference.route_softmax(logits, top_k)
    assert_near(routes.weights, weights)
    for expert, count in enumerate(routes.counts.tolist()):
        listed = sorted(routes.pairs[expert, :count].tolist())
        assert listed == (chosen[:4].flatten() == expert).nonzero()[:, 0].tolist()


def experts(dtype, mode, positions, count, activation="silu"):
    hidden, inner = (192, 64) if mode else (48, 20)
    stacks = [randn(count, *shape, dtype=dtype) / 8 for shape in ((2 * inner, hidden), (hidden, inner))]
    (gate_up, exact_gate_up), (down, exact_down) = (encoded(stack, mode) for stack in stacks)
    x, logits = randn(positions, hidden, dtype=dtype), randn(positions, count)
    logits[:, 0] += 5  # more pairs than one tile holds
    routes = routed(logits, None, ints([0] * positions), 2, 1, 1, 1)
    pairs = matmul.experts_down(matmul.experts_up(x, gate_up, routes, activation), down, routes)

    def linear(weights):
        return partial(reference.by_expert, lambda rows, expert: F.linear(rows, weights[expert]))

    chosen = reference.route_softmax(logits, 2)
    expected = reference.mix_experts(
        x.float(), *chosen, count, linear(exact_gate_up), linear(exact_down), activation
    )
    assert_near(pairs.float().view(positions, 2, -1).sum(dim=1), expected, dtype)


def linear(dtype, mode, rows, inner, outputs=50, activation="silu"):
    x, bias = randn(rows, inner, dtype=dtype), randn(outputs)
    weight, exact = encoded(randn(outputs, inner, dtype=dtype), mode)
    expected = F.linear(x.float(), exact, bias)
    assert_near(matmul.linear(x, weight, bias, torch.float32), expected, dtype)
    assert_near(matmul.linear(x, weight, bias, in_parts=True).sum(dim=1), expected, dtype)
    assert_near(
        matmul.linear(x, weight, bias, activation=activation), reference.glu(expected, activation), dtype
    )


def every_tiling(mode):
    """Each tiling that some size of step gets, on a product of several tiles that ends in a part of one.

    The interpreter tries those of every card. A GPU tries its own.
    """
    dtype, bits = DTYPES[1], {None: 16, "int4": 4}.get(mode, 8)
    cards = [is_like_hopper(DEVICE)] if DEVICE.type == "cuda" else [False, True]

    def forced(chosen, rows, width, bits, may_split, hopper):
        return chosen if may_split else chosen._replace(splits=1)

    def distinct(choose, *arguments):
        """Warps and stages mean nothing to the interpreter."""
        tilings = {choose(*each) for each in product(*arguments, cards)}
        return tilings if DEVICE.type == "cuda" else {each._replace(warps=4, stages=2) for each in tilings}

    for each in distinct(
        tiling.linear_tiling, (8, 64, 128, 129, 2048), (512, 4096, 32_768), [bits], (False, True)
    ):
        with patch.object(matmul, "linear_tiling", partial(forced, each)):
            inner = 2 * each.block_k * each.splits
            linear(dtype, mode, 130 if each.block_m > 32 else each.block_m + 2, inner, each.block_n + 6)
    for each in distinct(tiling.grouped_tiling, (1, 200), [bits], (False, True)):
        with patch.object(matmul, "grouped_tiling", return_value=each):
            experts(dtype, mode, each.block_m + 2, 2)


def reduce_logits(vocab):
    logits = randn(8, vocab) * 2
    logits[:, 7] += 20
    logits[0, [9, vocab - 1]] = 15  # a tie goes to the lower id
    columns = (
        [0, 0, 1, 0.5, 2, 2, 2, 2],
        [1, 0.5, 1, 1, 0.3, 1, 0.6, 1e-9],
        [0, 3, 0, 0, 0, 4, 50, 0],
        range(8),
    )
    settings = sampling.Sampling(*torch.tensor([list(column) for column in columns], device=DEVICE))
    out = logits.new_zeros(6, 10)
    reduce.reduce_logits(logits, settings, 7, out[:, 2:])
    expected = sampling.reduce_logits(logits, settings, 7, with_entropy=True)
    torch.testing.assert_close(out[:4, 2:], expected[:4], atol=0, rtol=1e-5)
    torch.testing.assert_close(out[4:, 2:], expected[4:], atol=1e-5, rtol=1e-5)


def _named(check, *arguments):
    def run():
        torch.manual_seed(0)
        check(*arguments)

    return "-".join([check.__name__, *(str(each).removeprefix("torch.") for each in arguments)]), run


def _in_each_dtype(check, *cases):
    return [_named(check, dtype, *case) for dtype in DTYPES for case in cases or [()]]


CHECKS = dict(
    [
        *_in_each_dtype(embedding),
        *_in_each_dtype(add_norm),
        *_in_each_dtype(glu, ("silu",), ("gelu_tanh",)),
        *_in_each_dtype(rotate_and_store, (12, 6, False), (16, 4, True)),
        *_in_each_dtype(attend, (2, 2, 12, 0), (7, 1, 32, 20), (4, 2, 16, 40)),
        *_in_each_dtype(attend, (2, 1, 256, 70, 2), (2, 1, 12, 20, 50)),
        *(_named(route, *case) for case in [(16, 4, 4), (18, 1, 3), (12, 3, 0)]),
        *_in_each_dtype(
            experts,
            (None, 20, 10),
            (None, 70, 3),
            (None, 4, 3, "gelu_tanh"),
            *((mode, 6, 3) for mode in MODES),
        ),
        *_in_each_dtype(
            linear, *((mode, *size) for mode in [None, *MODES] for size in [(3, 1024), (70, 192)])
        ),
        *_in_each_dtype(linear, (None, 3, 128, 50, "gelu_tanh"), ("int8", 300, 128)),
        *(_named(every_tiling, mode) for mode in [None, *MODES]),
        *(_named(reduce_logits, vocab) for vocab in (144, 9000)),
    ]
)

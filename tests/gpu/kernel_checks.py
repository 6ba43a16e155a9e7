"""Each Triton kernel against its reference, on a GPU or under Triton's interpreter. Needs no pytest."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl

from redraft.checkpoint.shapes import LLADA_8B
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.spans import Span, with_tree
from redraft.decoding.tree import MOST_NODES, DraftTree
from redraft.kernels import eight_bit, reference, sampling
from redraft.kernels.gpu import attention, inputs, pointwise, reduce, routing, stream
from redraft.kernels.gpu.inputs import Form
from redraft.kernels.quantization import hadamard_rotate
from redraft.runner.kv_cache import KVPool
from redraft.runner.packing import tiles_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter cannot multiply bfloat16, so there float16 takes the 16-bit tile sizes through their paces.
DTYPES = [torch.float32, torch.bfloat16 if DEVICE.type == "cuda" else torch.float16]
MODES = ["int8", "int4"] + ["fp8"] * (DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9))
EIGHT_BIT = [torch.int8] + [torch.float8_e4m3fn] * ("fp8" in MODES)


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


def assert_in_form(x, expected, form):
    """8-bit values may differ by one step, where a near tie is rounded the other way."""
    expected = hadamard_rotate(expected) if form.rotated else expected
    assert x.data.dtype == form.dtype
    if x.scales is None:
        return assert_near(x.data, expected, form.dtype)
    codes, scales = eight_bit.quantize(expected, form.dtype)
    assert_near(x.scales, scales)
    steps = (x.data.view(torch.int8).int() - codes.view(torch.int8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.01


def norms(dtype, width):
    """Every operation of a formula at once, written in every form."""
    x, update, routed = randn(3, width), randn(3, width, dtype=dtype), randn(3, 2, width, dtype=dtype)
    chosen, gain, (high, low) = torch.tensor([[1.0], [0], [1]], device=DEVICE), randn(width), randn(2, 1)
    formula = stream.total(
        stream.normed_where(stream.parts(x), chosen, 0.2),
        stream.normed(stream.parts(routed), gain, 0.3),
        stream.kept_where(stream.parts(update), chosen, 4),
    )
    expected = torch.where(chosen > 0, reference.rms_norm(x, None, 0.2), x) + 4 * chosen * update
    expected += reference.rms_norm(routed.float().sum(dim=1), gain, 0.3)
    expected *= torch.where(chosen > 0, high, low)
    wanted = [
        (randn(width), Form(each, rotated)) for each in (dtype, *EIGHT_BIT) for rotated in (False, True)
    ]
    stream.norm(written := stream.Norms.of(stream.scaled_by_role(formula, chosen, high, low), wanted, 0.1))
    assert_near(written.settled, expected)
    for (own_gain, form), each in zip(wanted, written.inputs, strict=True):
        assert_in_form(each, reference.rms_norm(expected, own_gain, 0.1), form)


def convert(dtype, activation):
    x = randn(2, 2 * 1100, dtype=dtype)
    expected = reference.glu(x.float(), activation) if activation else x.float()
    for form in [Form(dtype), Form(dtype, True), *(Form(each, each == torch.int8) for each in EIGHT_BIT)]:
        assert_in_form(inputs.convert(x, form, activation), expected, form)


def rotate_and_store(dtype, dim, half, normed, values_from_keys=False):
    """Values that come from keys are normed, as Gemma's. Queries with no norm have a gain, as Nemotron's."""
    counts, angles, gains = (
        [6, 2] if values_from_keys else [6, 2, 2],
        randn(3, 1, 2 * half),
        (randn(dim), randn(dim)),
    )
    qkv, rotation, gain = (
        randn(3, sum(counts), dim, dtype=dtype),
        (angles.cos(), angles.sin()),
        randn(3, 1, 1),
    )
    keys, values = torch.zeros(2, 6, 2, dim, dtype=dtype, device=DEVICE)
    queries = pointwise.rotate_and_store(
        qkv.flatten(1), gains if normed else [], 0.1, (*rotation, None if normed else gain), ints([4, -1, 1]),
        keys, values, values_from_keys, values_from_keys,
    )  # fmt: skip
    q, k, *v = qkv.float().split(counts, dim=1)
    v = reference.rms_norm(k, None, 0.1) if values_from_keys else v[0]
    q, k = (
        (reference.rms_norm(q, gains[0], 0.1), reference.rms_norm(k, gains[1], 0.1))
        if normed
        else (q * gain, k)
    )
    assert_near(queries[[0, 2]], reference.rotate(q, *rotation)[[0, 2]], dtype)
    assert_near(keys[[4, 1]], reference.rotate(k, *rotation)[[0, 2]], dtype)
    assert_near(values[[4, 1]], v[[0, 2]], dtype)
    assert not keys[[0, 2, 3, 5]].any() and not values[[0, 2, 3, 5]].any()


def attend(dtype, heads, kv_heads, dim, spare_tiles, window=None, pieces=1, many_keys=True):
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

    size = attention.tile_positions(heads, kv_heads, dim) * pieces
    tiles = tiles_of(spans, pages, size)[:, :3].tolist()
    by_row = [np.hstack([(span.block_starts(), span.visible, span.ancestors()) for span in spans]), [[0]] * 3]
    table, tiles, *seen = map(
        ints, (np.concatenate(pages), tiles + [[0, 0, 0]] * spare_tiles, *np.hstack(by_row))
    )
    q = F.pad(q, (0, 0, 0, 0, 0, 1))
    mixed = attention.attend(q, *pool.layers[0], table, tiles, size, *seen, window, 0.5, many_keys)
    assert_near(mixed[:fed], expected, dtype)


def rule_of(experts, top_k, bias=None, groups=1, top_groups=1, normalise=False, expert_scales=None):
    settings = (1.0, normalise) if bias is None else (2.5, top_k > 1)
    sizes = top_k, groups, experts // groups, top_groups
    return routing.Rule(bias, expert_scales, *map(tl.constexpr, (*settings, *sizes)))


def assert_routed(routes, weights, chosen):
    """The last position is padding."""
    assert_near(routes.weights, weights)
    for expert, count in enumerate(routes.counts.tolist()):
        listed = sorted(routes.pairs[expert, :count].tolist())
        assert listed == (chosen[:-1].flatten() == expert).nonzero()[:, 0].tolist()


def route(experts, top_k, groups, normalise=False):
    """Alone, and fused with the norm and the router's product."""
    x, update, gain, weight = randn(5, 150), randn(5, 2, 150), randn(150), randn(experts, 150) / 5
    router, slots = routing.RouterWeights(gain, weight, 0.5, randn(8, experts)), ints([0, 1, 2, 3, -1])
    normed = reference.rms_norm(x + update.sum(dim=1), gain, 0.1)
    logits = F.linear(normed, weight) * 0.5 + router.offsets[:5]
    if groups:
        bias = randn(experts) - 2  # negative ranks must still beat dropped groups
        rule = rule_of(experts, top_k, bias, groups, 2)
        weights, chosen = reference.route_sigmoid(logits, bias, top_k, groups, 2, 2.5)
    else:
        rule = rule_of(
            experts, top_k, normalise=normalise, expert_scales=randn(experts) if normalise else None
        )
        weights, chosen = reference.route_softmax(logits, top_k, normalise)
        weights = weights * rule.expert_scales[chosen] if normalise else weights
    assert_routed(routing.route(logits, rule, slots, slots.new_zeros(experts)), weights, chosen)
    both = stream.Norms.of(stream.total(stream.parts(x), stream.parts(update)), [(gain, Form(x.dtype))], 0.1)
    assert_routed(
        routing.norm_and_route(both, router, rule, slots, slots.new_zeros(experts)), weights, chosen
    )
    assert_near(both.inputs[0].data, normed)


def route_within_capacity():
    """Blocks that are whole, cut short, and of one position."""
    blocks = ints([0, 0, 1, 1, 1, 1, 2, 2, 2, 3, 4]).long()
    logits, bias, slots = randn(11, 12), randn(12) / 10, ints([0] * 10 + [-1])
    expected = reference.route_sigmoid(
        logits, reference.bias_within_capacity(logits, bias, blocks, 4), 3, 1, 1, 2.5
    )
    capacity = routing.Capacity(blocks, tl.constexpr(4), tl.constexpr(4))
    assert_routed(
        routing.route(logits, rule_of(12, 3, bias), slots, slots.new_zeros(12), capacity), *expected
    )


def reduce_logits(vocab, cap=None):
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
    tempering = torch.tensor([1, 1, 0.5, 1, 1, 2, 1, 1], device=DEVICE)
    left = reference.soft_cap(logits.clone(), cap) / tempering[:, None]
    expected = sampling.reduce_logits(left, settings, 7, with_entropy=True)
    reduce.reduce_logits(logits, settings, 7, out[:, 2:], tempering, cap)
    assert_near(reduce.probabilities(logits, out[:, 2:], 7, torch.float32), left)
    torch.testing.assert_close(out[:4, 2:], expected[:4], atol=0, rtol=1e-5)
    torch.testing.assert_close(out[4:, 2:], expected[4:], atol=1e-5, rtol=1e-5)


def named(check, *arguments):
    def run():
        torch.manual_seed(0)
        check(*arguments)

    return "-".join([check.__name__, *(str(each).removeprefix("torch.") for each in arguments)]), run


def in_each_dtype(check, *cases):
    return [named(check, dtype, *case) for dtype in DTYPES for case in cases or [()]]


CHECKS = dict(
    [
        *in_each_dtype(embedding),
        *in_each_dtype(norms, (48,), (320,)),
        *in_each_dtype(convert, ("silu",), ("gelu_tanh",), (None,)),
        *in_each_dtype(rotate_and_store, (12, 6, False), (16, 4, True), (512, 256, True, True)),
        *in_each_dtype(attend, (2, 2, 12, 0), (7, 1, 32, 20), (4, 2, 16, 40), (4, 2, 16, 0, None, 1, False)),
        *in_each_dtype(attend, (2, 1, 256, 70, 2), (2, 1, 12, 20, 50), (2, 1, 12, 70, 120)),
        named(attend, DTYPES[1], 8, 1, 512, 4, None, 8),
        *(named(route, *case) for case in [(16, 4, 4), (18, 1, 3), (12, 3, 0), (70, 3, 0, True)]),
        named(route_within_capacity),
        *(named(reduce_logits, *case) for case in [(144,), (9000,), (5000, 12.0)]),
    ]
)

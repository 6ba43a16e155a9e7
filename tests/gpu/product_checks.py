"""The matrix products against their references, on a GPU or under Triton's interpreter. Needs no pytest."""

from functools import partial
from itertools import product
from unittest.mock import patch

import torch
import torch.nn.functional as F

from gpu.kernel_checks import DEVICE, DTYPES, MODES, assert_near, in_each_dtype, ints, named, randn, rule_of
from redraft.kernels import eight_bit, reference
from redraft.kernels.gpu import matmul, routing, tiling
from redraft.kernels.gpu.dependent_launch import is_like_hopper
from redraft.kernels.gpu.inputs import Form, Input
from redraft.kernels.gpu.matmul import Product
from redraft.kernels.quantization import Quantized, hadamard_rotate, pack_nibbles, quantize

# As checkpoints come: codes, the columns that share a float32 scale, and whether there are offsets.
STORED = ["int4/32/offsets", "int4/128/offsets", "int8/16", "int8/64/offsets", "int8/128"]
STORED += ["fp8/128"] * ("fp8" in MODES)


def random_weight(mode, dtype, *shape):
    if mode is None or mode in MODES:
        weight = randn(*shape, dtype=dtype) / 8
        return quantize(weight, mode) if mode else (weight, None, None)
    kind, group, *offsets = mode.split("/")
    scales = randn(*shape[:-1], shape[-1] // int(group)) / 64
    if kind == "int4":
        return Quantized(pack_nibbles(torch.randint(16, shape, device=DEVICE)), scales, -7.3 * scales)
    return Quantized(
        quantize(randn(*shape), kind).codes, scales / 8, randn(*scales.shape) / 8 if offsets else None
    )


def operands(x, weight, narrow):
    """The kernel's input, and the two float32 matrices whose product it should give."""
    if narrow and (dtype := eight_bit.activation_dtype(weight)):
        codes, scales = eight_bit.quantize(x, dtype)
        return Input(codes, scales), eight_bit.dequantize(codes, scales), eight_bit.as_multiplied(weight)
    return Input(x), x.float(), weight[0].float() if weight[1] is None else weight.dequantize()


def linear(dtype, mode, rows, inner, narrow=False, outputs=50, activation="silu"):
    weight, bias = random_weight(mode, dtype, outputs, inner), randn(outputs)
    x, *exact = operands(randn(rows, inner, dtype=dtype), weight, narrow)
    expected, task = F.linear(*exact, bias), Product(x, weight, Form(torch.float32), bias)
    assert_near(matmul.linear(task), expected, dtype)
    assert_near(matmul.linear(task, in_parts=True).sum(dim=1), expected, dtype)
    gated = matmul.linear(task._replace(form=Form(dtype), activation=activation))
    assert_near(gated, reference.glu(expected, activation), dtype)


def experts(dtype, mode, positions, count, shared_mode=None, narrow=False, rotated=False, activation="silu"):
    """Both halves, each beside a wider shared expert. One expert has many pairs, and the last has none."""
    hidden, inner = (384, 128) if mode in STORED else (192, 64) if mode or shared_mode else (48, 20)
    logits = randn(positions, count + 1)
    logits[:, 0] += 5
    logits[:, -1] -= 20
    routes = routing.route(logits, rule_of(count + 1, 2), None, ints([0] * (count + 1)))
    pair_weights, chosen = reference.route_softmax(logits, 2)

    def half(rows, columns, outputs, shared_columns, shared_outputs, activation):
        form, tasks, exact = Form(dtype, rotated and bool(activation)), [], []
        sizes = (rows, columns, count + 1, outputs), (positions, shared_columns, shared_outputs)
        for own_mode, (height, width, *stack) in zip((mode, shared_mode), sizes, strict=True):
            weight = random_weight(own_mode, dtype, *stack, width)
            x, *matrices = operands(randn(height, width, dtype=dtype), weight, narrow)
            tasks.append(Product(x, weight, form, None, activation))
            exact.append(matrices)
        x, weights = exact[0]
        by_pair = x.repeat_interleave(2 * positions // rows, dim=0)
        expected = [torch.einsum("pk,pnk->pn", by_pair, weights[chosen.flatten()]), F.linear(*exact[1])]
        if activation:
            expected = [reference.glu(each, activation) for each in expected]
        else:
            expected[0] *= pair_weights.view(-1, 1)
        for ours, theirs in zip(matmul.grouped(routes, *tasks), expected, strict=True):
            assert_near(ours, hadamard_rotate(theirs) if form.rotated else theirs, dtype)

    half(positions, hidden, 2 * inner - 8, hidden, 3 * inner, activation)
    half(2 * positions, inner, hidden, 2 * inner, hidden, None)


def experts_with_column_orders(dtype):
    """As act-order checkpoints have. There are more experts at work than the launch expects."""
    x, weight = randn(4, 100, dtype=dtype), random_weight("int4/32/offsets", dtype, 8, 40, 128)
    orders, chosen = torch.randint(100, (8, 128), device=DEVICE).int(), torch.arange(8, device=DEVICE)
    logits = F.one_hot(chosen, 8).view(4, 2, 8).mul(ints([[9], [8]])).sum(dim=1).float()
    routes = routing.route(logits, rule_of(8, 2), None, ints([0] * 8))
    [ours] = matmul.grouped(routes, Product(Input(x), weight, Form(dtype), None, "silu", orders))
    gathered = x.float().repeat_interleave(2, dim=0).gather(1, orders.long())
    assert_near(ours, reference.glu(torch.einsum("pk,pnk->pn", gathered, weight.dequantize()), "silu"), dtype)


def every_tiling(mode, narrow):
    """Each tiling that some size of step gets, on a product of several tiles that ends in a part of one.

    The interpreter tries those of every card. A GPU tries its own.
    """
    dtype, bits = DTYPES[1], {None: 16, "int4": 4}.get(mode, 8)
    cards = [is_like_hopper(DEVICE)] if DEVICE.type == "cuda" else [False, True]

    def forced(chosen, rows, width, may_split, work):
        return chosen if may_split else chosen._replace(splits=1)

    def distinct(choose, *arguments, rotates=False):
        """Warps and stages mean nothing to the interpreter."""
        works = [tiling.Work(bits, bits == 4, 8 if narrow else 16, rotates, hopper) for hopper in cards]
        tilings = {choose(*each) for each in product(*arguments, works)}
        return tilings if DEVICE.type == "cuda" else {each._replace(warps=4, stages=2) for each in tilings}

    for each in distinct(tiling.linear_tiling, (8, 64, 128, 129, 2048), (512, 4096, 32_768), (False, True)):
        with patch.object(matmul, "linear_tiling", partial(forced, each)):
            inner = 2 * each.block_k * each.splits
            linear(
                dtype, mode, 130 if each.block_m > 32 else each.block_m + 2, inner, narrow, each.block_n + 6
            )
    for rotated in {False, mode == "int4" and not narrow}:
        for each in distinct(tiling.grouped_tiling, (1, 200), (False, True), rotates=rotated):
            with patch.object(matmul, "grouped_tiling", return_value=each):
                experts(dtype, mode, each.block_m + 2, 2, mode and "int8", narrow, rotated)


CHECKS = dict(
    [
        *in_each_dtype(
            linear, *((mode, *size) for mode in [None, *MODES] for size in [(3, 1024), (70, 192)])
        ),
        *in_each_dtype(linear, (None, 3, 128, False, 50, "gelu_tanh"), *((mode, 3, 384) for mode in STORED)),
        *(named(linear, DTYPES[1], mode, 5, 1152, True) for mode in STORED),
        *(named(linear, DTYPES[1], mode, 5, 704, True) for mode in MODES),
        *in_each_dtype(
            experts,
            (None, 20, 10),
            (None, 70, 3),
            (None, 4, 3, None, False, False, "gelu_tanh"),
            *((mode, 6, 3, mode) for mode in MODES),
            ("int4", 6, 3, "int8", False, True),
            ("int4/128/offsets", 6, 3),
        ),
        *(named(experts, DTYPES[1], mode, 6, 3, None, True) for mode in STORED[:1] + STORED[-1:]),
        *in_each_dtype(experts_with_column_orders),
        *(named(every_tiling, mode, False) for mode in [None, *MODES]),
        *(named(every_tiling, mode, True) for mode in MODES),
    ]
)

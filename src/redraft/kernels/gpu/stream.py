"""The residual stream. What is to be added to it, normed or scaled waits as a formula for the next norm.

That norm's kernel works the formula out, and writes the input of each product that follows. So all that lies
between two products costs one launch. The formula's structure is compiled in.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import launch_options, wait_for_previous_kernel
from redraft.kernels.gpu.inputs import Form, Input, row_block, store_input


class Formula(NamedTuple):
    """[rows, width] in float32: an operation on the sum of `terms`. The functions below make them."""

    operation: tl.constexpr
    arguments: tuple[Any, ...]
    terms: tuple["Formula", ...]

    @property
    def first_tensor(self) -> Tensor:
        return self.terms[0].first_tensor if self.terms else self.arguments[0]

    @property
    def only_adds(self) -> bool:
        """Whether a few columns can be worked out without the rest of their row."""
        return self.operation.value in ("parts", "total") and all(term.only_adds for term in self.terms)


def parts(x: Tensor) -> Formula:
    """[rows, width], or [rows, parts, width] to be summed."""
    return Formula(tl.constexpr("parts"), (x, tl.constexpr(x.shape[1] if x.ndim == 3 else 1)), ())


def total(*terms: Formula) -> Formula:
    return Formula(tl.constexpr("total"), (), terms)


def normed(x: Formula, gain: Tensor, eps: float) -> Formula:
    return Formula(tl.constexpr("normed"), (gain, eps), (x,))


def normed_where(x: Formula, chosen: Tensor, eps: float) -> Formula:
    """With no gain. Like the functions that follow, it takes a 1 or a 0 for each row."""
    return Formula(tl.constexpr("normed_where"), (chosen, eps), (x,))


def kept_where(x: Formula, chosen: Tensor, factor: float) -> Formula:
    return Formula(tl.constexpr("kept_where"), (chosen, float(factor)), (x,))


def scaled_by_role(x: Formula, chosen: Tensor, if_chosen: Tensor, otherwise: Tensor) -> Formula:
    return Formula(tl.constexpr("scaled_by_role"), (chosen, if_chosen, otherwise), (x,))


@triton.jit
def evaluate(formula, rows, columns, inside, WIDTH: tl.constexpr):
    x = tl.zeros(inside.shape, tl.float32)
    for term in tl.static_range(len(formula.terms)):
        x += evaluate(formula.terms[term], rows, columns, inside, WIDTH)
    if formula.operation == "parts":
        source = formula.arguments[0]
        count: tl.constexpr = formula.arguments[1]
        for part in tl.static_range(count):
            x += tl.load(source + (rows * count + part) * WIDTH + columns, inside, 0).to(tl.float32)
    elif formula.operation == "normed":
        gain, eps = formula.arguments
        x *= _inverse_rms(x, eps, WIDTH) * tl.load(gain + columns, inside, 0)
    elif formula.operation == "normed_where":
        chosen, eps = formula.arguments
        x *= tl.where(tl.load(chosen + rows) > 0, _inverse_rms(x, eps, WIDTH), 1)
    elif formula.operation == "kept_where":
        chosen, factor = formula.arguments
        x = tl.where(tl.load(chosen + rows) > 0, x * factor, 0)
    elif formula.operation == "scaled_by_role":
        chosen, if_chosen, otherwise = formula.arguments
        x *= tl.where(tl.load(chosen + rows) > 0, tl.load(if_chosen), tl.load(otherwise))
    return x


@triton.jit
def _inverse_rms(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


class Norms(NamedTuple):
    """A formula, where its value goes, and the norms of it that are wanted."""

    formula: Formula
    settled: Tensor
    gains: tuple[Tensor, ...]
    inputs: tuple[Input, ...]
    eps: float
    width: tl.constexpr
    block: tl.constexpr

    @classmethod
    def of(cls, formula: Formula, wanted: Sequence[tuple[Tensor, Form]], eps: float) -> "Norms":
        like = formula.first_tensor
        rows, width = len(like), like.shape[-1]
        inputs = tuple(form.empty(rows, width, like.device) for _, form in wanted)
        settled, gains = like.new_empty(rows, width, dtype=torch.float32), tuple(gain for gain, _ in wanted)
        return cls(
            formula, settled, gains, inputs, float(eps), tl.constexpr(width), tl.constexpr(row_block(width))
        )


@triton.jit
def norm_row(norms, row, DEPENDENT_LAUNCH: tl.constexpr):
    """Waits for the previous kernel, and returns what the row was multiplied by before its gains."""
    columns, gains = tl.arange(0, norms.block), ()
    inside = columns < norms.width
    for each in tl.static_range(len(norms.gains)):
        gains += (tl.load(norms.gains[each] + columns, inside, 0),)  # type: ignore[assignment]
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x = evaluate(norms.formula, row, columns, inside, norms.width)
    tl.store(norms.settled + row * norms.width + columns, x, inside)
    inverse_rms = _inverse_rms(x, norms.eps, norms.width)
    for each in tl.static_range(len(norms.gains)):
        store_input(norms.inputs[each], x * inverse_rms * gains[each], row, 0, norms.width)
    return inverse_rms


@triton.jit
def _norm(norms, DEPENDENT_LAUNCH: tl.constexpr):
    norm_row(norms, tl.program_id(0).to(tl.int64), DEPENDENT_LAUNCH)


def norm(norms: Norms) -> None:
    """Fills `settled`, and each of `inputs` with `reference.rms_norm` of it."""
    _norm[(len(norms.settled),)](norms, num_warps=8, **launch_options(norms.settled.device))

"""Decoders that never take a token back. They differ only in which masks each forward commits."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats
from redraft.decoding.decoder import Decoder, Read, Steps, or_most_confident
from redraft.settings import check_range, check_types


@dataclass(frozen=True)
class CommitRule(Decoder):
    def select(self, confidence: Floats, steps_left: int) -> NDArray[np.bool_]:
        raise NotImplementedError

    def step_budget(self, canvas: Canvas) -> int:
        return canvas.grid.size

    def fill(self, canvas: Canvas, block: range) -> Steps:
        steps_left = self.step_budget(canvas)
        if canvas.anchored and steps_left > 1:
            yield from self.anchor(canvas, block)
            steps_left -= 1
        while len(masks := canvas.masks_in(block)):
            canvas.final = int(masks[0])
            tokens, confidence, *_ = yield Read(block, masks)
            chosen = or_most_confident(self.select(confidence, steps_left), confidence, canvas)
            canvas.commit(masks[chosen], tokens[chosen], confidence[chosen])
            steps_left -= 1


@dataclass(frozen=True)
class Vanilla(CommitRule):
    """LLaDA: a fixed number of steps a block (by default one a token), most confident first."""

    name = "vanilla"
    steps: int | None = None

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "steps", 1)

    def step_budget(self, canvas: Canvas) -> int:
        return self.steps or canvas.grid.size

    def select(self, confidence: Floats, steps_left: int) -> NDArray[np.bool_]:
        return _ranks(confidence) <= math.ceil(len(confidence) / steps_left)


@dataclass(frozen=True)
class Threshold(CommitRule):
    """Fast-dLLM: every mask that is confident enough."""

    name = "threshold"
    threshold: float = 0.9

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold", 0, 1)

    def select(self, confidence: Floats, steps_left: int) -> NDArray[np.bool_]:
        return confidence >= self.threshold


@dataclass(frozen=True)
class Factor(CommitRule):
    """Fast-dLLM: the n most confident masks, for the largest n with (n + 1)(1 - c_n) < factor."""

    name = "factor"
    factor: float = 1.0

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "factor", 0)

    def select(self, confidence: Floats, steps_left: int) -> NDArray[np.bool_]:
        # The left side grows with n, so the ranks that pass are the top ones.
        return (_ranks(confidence) + 1) * (1 - confidence) < self.factor


def _ranks(confidence: Floats) -> NDArray[np.int64]:
    """1 for the most confident; ties go to the left."""
    return (-confidence).argsort(kind="stable").argsort() + 1

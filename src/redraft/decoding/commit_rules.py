"""Decoders that never take a token back. They differ only in which masks each forward commits."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Decoder, Prediction, Read, Steps, or_most_confident, ranks
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class CommitRule(Decoder):
    # LLaDA's confidence_eos_eot_inf. A model tuned on padded answers is surest of the end tokens, and
    # committing those first cuts its answer short.
    hold_eos: bool = field(default=False, kw_only=True)

    def certainty(self, prediction: Prediction) -> Floats:
        return prediction.confidence

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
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
            prediction = yield Read(block, masks)
            certainty = self.certainty(prediction)
            if self.hold_eos:
                ends = np.isin(prediction.tokens, list(canvas.stop_ids))
                certainty = certainty if ends.all() else np.where(ends, -np.inf, certainty)
            chosen = or_most_confident(self.select(certainty, masks, steps_left), certainty, canvas)
            canvas.commit(masks[chosen], prediction.tokens[chosen], prediction.confidence[chosen])
            steps_left -= 1

    def __str__(self) -> str:
        """`hold_eos` comes after the rule's own settings, and only when it is on."""
        name, _, settings = super().__str__().partition(":")
        hold_eos, *own = settings.split(",")
        return f"{name}:{','.join([*own, hold_eos] if self.hold_eos else own)}"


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

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        return ranks(certainty) <= math.ceil(len(masks) / steps_left)


@dataclass(frozen=True)
class Threshold(CommitRule):
    """Fast-dLLM: every mask that is confident enough."""

    name = "threshold"
    threshold: float = 0.9

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold", 0, 1)

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        return certainty >= self.threshold


@dataclass(frozen=True)
class Factor(CommitRule):
    """Fast-dLLM: the n most confident masks, for the largest n with (n + 1)(1 - c_n) < factor."""

    name = "factor"
    factor: float = 1.0

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "factor", 0)

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        # The left side grows with n, so the ranks that pass are the top ones.
        return (ranks(certainty) + 1) * (1 - certainty) < self.factor


@dataclass(frozen=True)
class Hierarchical(CommitRule):
    """dInfer: every confident mask, and the best of each run of masks unless it is below `low_threshold`."""

    name = "hierarchical"
    threshold: float = 0.95
    low_threshold: float = 0.2

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold low_threshold", 0, 1)

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        chosen = certainty > self.threshold
        for run in np.split(np.arange(len(masks)), np.flatnonzero(np.diff(masks) > 1) + 1):
            best = run[certainty[run].argmax()]
            chosen[best] |= certainty[best] > self.low_threshold
        return chosen


@dataclass(frozen=True)
class Entropy(CommitRule):
    """dParallel: every mask whose prediction has at most `threshold` nats of entropy."""

    name = "entropy"
    needs_entropy = True
    threshold: float = 0.5

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold", 0)

    def certainty(self, prediction: Prediction) -> Floats:
        return -prediction.entropy

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        return -certainty <= self.threshold

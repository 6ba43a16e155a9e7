"""Decoders that never take a token back. They differ only in which masks each forward commits."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Decoder, Prediction, Read, Steps, or_most_confident, quiet, ranks
from redraft.decoding.traits import ModelTraits
from redraft.utils.settings import check_range, check_types

PUBLISHED_SUB_BLOCK = 8  # Fast-dLLM v2's


@dataclass(frozen=True)
class CommitRule(Decoder):
    # LLaDA's confidence_eos_eot_inf. A model tuned on padded answers is surest of the end tokens, and
    # committing those first cuts its answer short.
    hold_eos: bool = quiet(False)

    def certainty(self, prediction: Prediction) -> Floats:
        return prediction.confidence

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        raise NotImplementedError

    def step_budget(self, canvas: Canvas) -> int:
        return canvas.grid.size

    def next_read(self, canvas: Canvas, block: range, masks: Ints) -> Read:
        """Its positions are the masks that this step may commit."""
        return Read(block, masks)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        steps_left = self.step_budget(canvas)
        if canvas.anchored and steps_left > 1:
            yield from self.anchor(canvas, block)
            steps_left -= 1
        while len(masks := canvas.masks_in(block)):
            canvas.final = int(masks[0])
            read = self.next_read(canvas, block, masks)
            masks, prediction = read.positions, (yield read)
            certainty = self.certainty(prediction)
            if self.hold_eos:
                ends = np.isin(prediction.tokens, list(canvas.stop_ids))
                certainty = certainty if ends.all() else np.where(ends, -np.inf, certainty)
            chosen = or_most_confident(self.select(certainty, masks, steps_left), certainty, canvas)
            canvas.commit(masks[chosen], prediction.tokens[chosen], prediction.confidence[chosen])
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

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        return ranks(certainty) <= math.ceil(len(masks) / steps_left)


@dataclass(frozen=True)
class Threshold(CommitRule):
    """Fast-dLLM: every mask that is confident enough. Without a threshold, the most confident alone.

    With `sub_block`, as in Fast-dLLM v2, a block is cut into parts of that size, which are filled in order.
    """

    name = "threshold"
    threshold: float | None = 0.9
    sub_block: int | None = quiet(None)

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold", 0, 1)
        check_range(self, "sub_block", 1)

    def for_model(self, model: ModelTraits) -> Decoder:
        """On the seeded models a threshold of 1 means one token a step, even where confidences round to 1."""
        if not model.seeded:
            return self
        return replace(
            self,
            threshold=None if self.threshold == 1 else self.threshold,
            sub_block=self.sub_block or (PUBLISHED_SUB_BLOCK if model.shift else None),
        )

    def next_read(self, canvas: Canvas, block: range, masks: Ints) -> Read:
        if not self.sub_block:
            return Read(block, masks)
        leftmost = int(masks[0])
        start = leftmost - (leftmost - canvas.grid.start(leftmost)) % self.sub_block
        part = range(start, min(start + self.sub_block, block.stop))
        return Read(block, masks[masks < part.stop], sub_block=part)

    def select(self, certainty: Floats, masks: Ints, steps_left: int) -> NDArray[np.bool_]:
        return ranks(certainty) == 1 if self.threshold is None else certainty >= self.threshold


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

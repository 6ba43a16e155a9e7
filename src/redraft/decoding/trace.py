from dataclasses import dataclass, field, replace

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Prediction, Read


@dataclass(frozen=True)
class Step:
    """What one denoising forward did. Positions count from the prompt's start."""

    start: int
    tokens: list[int | None]  # the window afterwards, from `start`; None is a mask
    confidence: list[float | None]  # from this forward where it scored the position, else from its commit
    committed: list[int]
    revised: list[int]
    remasked: list[int]
    rollback: bool
    fallback: bool
    accepted: int = 0  # how many of `committed`, from the first, were a drafter's guesses
    rejected: list[int] = field(default_factory=list)  # the token ids of the rest of its best guess


class Snapshot:
    """The canvas before a decoder's step, to tell afterwards what the step did."""

    def __init__(self, canvas: Canvas) -> None:
        self.canvas = canvas
        self.tokens, self.masked = canvas.tokens.copy(), canvas.masked.copy()
        self.start = canvas.start
        self.rollbacks, self.fallbacks = canvas.rollbacks, canvas.fallbacks

    def step(self, read: Read, prediction: Prediction) -> Step:
        canvas = self.canvas
        rollback = canvas.rollbacks > self.rollbacks
        start = read.window.start if read.attention else canvas.grid.start(read.window.start)
        start = max(start - rollback * canvas.grid.size, self.start)
        checked = read.tree is not None
        if checked:  # a draft that lay on the canvas is written only now
            self.masked[read.window.start :] = True
        # A speculative step adds the model's own token after the drafts that it read.
        window = slice(start, max(read.window.stop, canvas.final))
        confidence = np.where(canvas.masked, None, canvas.confidence)  # type: ignore[call-overload]
        # A tree of drafts has several rows for a position, and only the canvas knows which one was kept.
        if (np.diff(read.positions) > 0).all():
            confidence[read.positions] = prediction.confidence.tolist()
        decoded = ~canvas.masked
        return Step(
            start=window.start,
            tokens=np.where(decoded, canvas.tokens, None)[window].tolist(),  # type: ignore[call-overload]
            confidence=confidence[window].tolist(),
            committed=np.flatnonzero(self.masked & decoded).tolist(),
            revised=np.flatnonzero(~self.masked & decoded & (self.tokens != canvas.tokens)).tolist(),
            remasked=np.flatnonzero(~self.masked & canvas.masked).tolist(),
            rollback=rollback,
            fallback=canvas.fallbacks > self.fallbacks,
            accepted=canvas.accepted if checked else 0,
            rejected=list(canvas.rejected) if checked else [],
        )


class Recorder:
    """Keeps a step for each denoising forward, and one for the latest forward of any role."""

    def __init__(self, canvas: Canvas) -> None:
        self.canvas, self._before = canvas, Snapshot(canvas)
        self.steps: list[Step] = []
        self.latest: Step | None = None

    def record(self, read: Read, prediction: Prediction) -> None:
        self.latest = step = self._before.step(read, prediction)
        if read.role == "step":
            self.steps.append(step)
        elif read.role == "check" and read.tree and self.steps:
            self.steps[-1] = replace(self.steps[-1], accepted=step.accepted, rejected=step.rejected)
        if read.role != "aside":
            self._before = Snapshot(self.canvas)

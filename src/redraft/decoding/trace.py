from dataclasses import dataclass, field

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
        # A speculative step adds the model's own token after the drafts that it read.
        start = max(canvas.grid.start(read.window.start) - rollback * canvas.grid.size, self.start)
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
            accepted=canvas.accepted,
            rejected=list(canvas.rejected),
        )

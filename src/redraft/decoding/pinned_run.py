"""Holds a block that is denoised as a whole to a grammar.

The block is denoised freely until it settles. If its text then breaks the grammar, the valid run that it
begins with is pinned, and denoising goes on with the next position restricted to what the grammar allows.
So each settling pins at least one more token.
"""

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Prediction


class PinnedRun:
    """The block's tokens below `canvas.final`. Without a constraint there are none."""

    def __init__(self, canvas: Canvas, block: range) -> None:
        self.canvas, self.block, self.constraint = canvas, block, canvas.constraint

    def allowed(self) -> dict[int, bytes] | None:
        return {self.canvas.final - self.block.start: self.constraint.allowed()} if self.constraint else None

    def imposed_on(self, prediction: Prediction) -> Prediction:
        """A pinned token is predicted as it stands, and without any entropy."""
        canvas, run = self.canvas, slice(self.block.start, self.canvas.final)
        if run.start == run.stop:
            return prediction
        entries = np.array(self.block) < run.stop
        return prediction.overwritten(entries, canvas.tokens[run], canvas.confidence[run], entropy=0)

    def extend(self) -> bool:
        """Pins the settled text's valid run, and what the grammar forces next. True if the block is done."""
        canvas, constraint, stop = self.canvas, self.constraint, self.block.stop
        if not constraint:
            return True
        restricted, *rest = canvas.tokens[canvas.final : stop].tolist()
        constraint.append(restricted)
        canvas.final += 1 + constraint.extend(rest)
        canvas.append_forced(constraint.extend_by_forced(stop - canvas.final))
        return constraint.ended or canvas.final == stop

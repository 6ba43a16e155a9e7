"""The likeliest tokens at each position of an answer, as of the forward that last committed it."""

import numpy as np

from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.decoder import Prediction
from redraft.engine.result import Alternatives


class TopLogprobs:
    def __init__(self, canvas: Canvas, count: int) -> None:
        self.canvas, self.count = canvas, count
        self._noted: dict[int, tuple[tuple[int, float], Alternatives]] = {}

    def note(self, positions: Ints, prediction: Prediction) -> None:
        """After the decoder's step. An entry was committed if the canvas holds its token and confidence."""
        canvas = self.canvas
        held, confidence = canvas.tokens[positions], canvas.confidence[positions]
        committed = (held == prediction.tokens) & (confidence == prediction.confidence)
        committed |= (held == prediction.top_tokens) & (confidence == prediction.top_confidence)
        for entry in np.flatnonzero(committed):
            tokens, logprobs = prediction.alternatives[entry, :, : self.count].tolist()
            position = int(positions[entry])
            self._noted[position] = self._held(position), list(zip(map(int, tokens), logprobs, strict=True))

    def at(self, position: int) -> Alternatives:
        """A token that a constraint forced has no rivals."""
        held, alternatives = self._noted.get(position, (None, []))
        return alternatives if held == self._held(position) else [(int(self.canvas.tokens[position]), 0.0)]

    def _held(self, position: int) -> tuple[int, float]:
        return int(self.canvas.tokens[position]), float(self.canvas.confidence[position])

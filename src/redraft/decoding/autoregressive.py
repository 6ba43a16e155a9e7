from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps


@dataclass(frozen=True)
class Autoregressive(Decoder):
    """One token a forward, from left to right."""

    name = "autoregressive"
    causal = True

    def decode(self, canvas: Canvas) -> Steps:
        for at in range(canvas.start, canvas.limit):
            window, position = range(at, at + 1), np.array([at])
            prediction = yield Read(window, position, attention="causal", shift=True)
            canvas.commit(position, prediction.tokens, prediction.confidence)
            canvas.final = window.stop
            if canvas.holds_stop(window):
                return

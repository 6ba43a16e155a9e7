from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps


@dataclass(frozen=True)
class Autoregressive(Decoder):
    """One token a forward, from left to right."""

    name = "autoregressive"
    causal = True

    def fill(self, canvas: Canvas, block: range) -> Steps:
        position = np.array(block)
        prediction = yield Read(block, position)
        canvas.commit(position, prediction.tokens, prediction.confidence)

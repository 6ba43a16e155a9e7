from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas, Floats
from redraft.decoding.decoder import Chosen, Decoder, Read, Steps, or_most_confident
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class SPD(Decoder):
    """DMax's Soft Parallel Decoding. It needs a model trained with OPUT.

    A promoted token stays open to revision until its block ends. Meanwhile the model sees it blended with
    the mask, in proportion to its confidence.
    """

    name = "spd"
    revises = True
    threshold: float = 0.5
    accept: float | None = 0.9
    prefix: bool = True
    hybrid: bool = True
    consistency: bool = True

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold accept", 0, 1)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        active = canvas.masks_in(block)
        promoted = np.zeros(len(active), bool)
        for _ in range(canvas.grid.size):
            tokens, confidence, top_tokens, top_confidence, *_ = yield Read(block, active)

            confident = self.accept is not None and top_confidence.min() >= self.accept
            consistent = self.consistency and promoted.all() and (tokens == canvas.tokens[active]).all()
            if confident or consistent:
                break

            masks = (~promoted).nonzero()[0]
            if len(masks):
                promoted[masks[self.promote(confidence[masks], canvas)]] = True
            canvas.commit(active[promoted], tokens[promoted], confidence[promoted])
            if self.hybrid:
                canvas.show(active[promoted], top_tokens[promoted], top_confidence[promoted])
        canvas.commit(active, tokens, confidence)

    def promote(self, confidence: Floats, canvas: Canvas) -> Chosen:
        """The longest confident run of masks from the left, and at least the leftmost."""
        passed = confidence >= self.threshold
        if not self.prefix:
            return or_most_confident(passed, confidence, canvas)
        run = np.logical_and.accumulate(passed)
        canvas.fallbacks += int(not run[0])
        run[0] = True
        return run

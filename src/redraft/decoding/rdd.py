from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps, or_most_confident
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class RDD(Decoder):
    """Reversible Diffusion Decoding: when no mask is confident, reopen the block before.

    With a `recovery_factor` below `factor` it is RDD*, which hurries until it has had to roll back.
    Every forward commits a token or spends a rollback, so a block of B with r rollbacks takes at most
    B + r + B·r(r + 1)/2 forwards.
    """

    name = "rdd"
    revises = True
    factor: float = 1.0
    recovery_factor: float | None = None
    rollbacks: int = 1
    sensitivity: float = 1.0
    random: bool = False  # the ablation: as many tokens are re-masked, but blind to confidence

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "factor recovery_factor rollbacks sensitivity", 0)

    @property
    def reach(self) -> int:
        return self.rollbacks

    def fill(self, canvas: Canvas, block: range) -> Steps:
        window, budget, factor = block, self.rollbacks, self.factor
        yield from self.anchor(canvas, window)
        while len(masks := canvas.masks_in(window)):
            tokens, confidence, *_ = yield Read(window, masks)
            passed = confidence >= 1 - factor / (len(masks) + 1)

            if not passed.any() and budget > 0 and window.start > canvas.start:
                window = range(canvas.blocks_back(window, 1), block.stop)
                budget -= 1
                factor = self.factor if self.recovery_factor is None else self.recovery_factor
                self.reopen(canvas, range(window.start, block.start))
                yield from self.seed(canvas, window)
                yield from self.anchor(canvas, window)
            else:
                chosen = or_most_confident(passed, confidence, canvas)
                canvas.commit(masks[chosen], tokens[chosen], confidence[chosen])

    def reopen(self, canvas: Canvas, blocks: range) -> None:
        """Re-masks each token with probability 1 - c^λ, c being its confidence when it was committed."""
        positions = np.array(blocks)
        decoded = positions[~canvas.masked[positions]]
        kept = canvas.rng.random(len(decoded)) < canvas.confidence[decoded] ** self.sensitivity
        canvas.remask(decoded[~(canvas.rng.permutation(kept) if self.random else kept)])
        canvas.rollbacks += 1

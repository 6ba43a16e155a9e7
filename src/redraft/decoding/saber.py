import math
from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps, ranks
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class Saber(Decoder):
    """Commits what beats the mean confidence so far, or else the best `n`. Then re-masks a few tokens whose
    confidence fell most. It re-masks fewer than it commits, so it ends."""

    name = "saber"
    revises = True
    whole_answer = True
    n: int = 2

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "n", 1)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        active = canvas.masks_in(block)
        at_commit, before = np.full(len(active), np.nan), np.zeros(len(active), np.float32)
        while True:
            tokens, confidence, _, now, *_ = yield Read(block, active)
            masked = canvas.masked[active]
            chosen = masked & (confidence > (1 if np.isnan(at_commit).all() else np.nanmean(at_commit)))
            if chosen.sum() < self.n:
                chosen = masked & (ranks(np.where(masked, confidence, -1)) <= self.n)
            canvas.commit(active[chosen], tokens[chosen], confidence[chosen])
            at_commit[chosen] = confidence[chosen]
            if not (masked := canvas.masked[active]).any():
                return

            count = min(chosen.sum() - 1, max(self.n // 2, math.ceil(chosen.sum() / 8)))
            canvas.remask(active[ranks(np.where(masked, -np.inf, before - now)) <= count])
            before = now

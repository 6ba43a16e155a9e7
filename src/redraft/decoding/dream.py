from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps, ranks
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class Dream(Decoder):
    """Dream's own schedule: as time falls from 1, each step commits the share of the masks that it has lost.

    That may be none. `origin` commits each mask with that probability, and the other orders the best ones.
    """

    name = "dream"
    whole_answer = True
    needs_entropy = True
    steps: int | None = None
    order: Literal["entropy", "confidence", "margin", "origin"] = "entropy"

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "steps", 1, 4096)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        times = np.linspace(1, 0.001, (self.steps or len(block)) + 1)
        times[-1] = 0  # the last step commits the rest
        for now, then in pairwise(times):
            if not len(masks := canvas.masks_in(block)):
                return
            canvas.final = int(masks[0])
            tokens, confidence, _, _, entropy, margin, *_ = yield Read(block, masks)
            share = 1 - then / now
            if self.order == "origin":
                chosen = canvas.rng.random(len(masks)) < share
            else:
                certainty = {"entropy": -entropy, "confidence": confidence, "margin": margin}[self.order]
                chosen = ranks(certainty) <= len(masks) * share
            canvas.commit(masks[chosen], tokens[chosen], confidence[chosen])

from dataclasses import dataclass

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps, or_most_confident
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class Edit(Decoder):
    """LLaDA2.1: threshold decoding, in which a confident prediction also overwrites a decoded token.

    It needs a model trained to edit. A full block ends when nothing changes, or after `max_post_steps`.
    """

    name = "edit"
    revises = True
    threshold: float = 0.7
    edit_threshold: float = 0.5
    max_post_steps: int = 16

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold edit_threshold", 0, 1)
        check_range(self, "max_post_steps", 0, 256)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        active, post_steps = canvas.masks_in(block), 0
        while (masked := canvas.masked[active]).any() or post_steps < self.max_post_steps:
            tokens, confidence, *_ = yield Read(block, active)
            chosen = ~masked & (tokens != canvas.tokens[active]) & (confidence > self.edit_threshold)
            if masked.any():
                masks = masked.nonzero()[0]
                chosen[
                    masks[or_most_confident(confidence[masks] >= self.threshold, confidence[masks], canvas)]
                ] = True
            elif chosen.any():
                post_steps += 1
            else:
                return
            canvas.commit(active[chosen], tokens[chosen], confidence[chosen])

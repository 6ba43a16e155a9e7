from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class Redraft(Decoder):
    """SPD over a sliding window of blocks, with rollback. Like SPD, it needs a model trained with OPUT.

    The forward that checks one block also drafts those after it. Where the check changes a block, the
    drafts after it rest on text that is gone, so they are rolled back to their last confident token.
    """

    name = "redraft"
    revises = True
    threshold: float = 0.5
    accept: float = 0.9
    keep: float = 0.7
    window: int = 2

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold accept keep", 0, 1)
        check_range(self, "window", 1)

    def decode(self, canvas: Canvas) -> Steps:
        age = 0  # of the first block, in forwards
        while True:
            blocks = self.in_flight(canvas)
            start, active = blocks[0].start, np.arange(blocks[0].start, blocks[-1].stop)
            tokens, confidence, top_tokens, top_confidence, *_ = yield Read(
                range(start, blocks[-1].stop), active
            )
            masked, age = canvas.masked[active], age + 1
            changed = masked | (tokens != canvas.tokens[active])
            # Through the first block that changed, a prediction saw the earlier blocks as they stay.
            sound = active < canvas.grid.end(int(active[changed.argmax()])) if changed.any() else ~changed

            for block in blocks:
                own = slice(block.start - start, block.stop - start)
                confident = top_confidence[own].min() >= self.accept
                consistent = not changed[: own.stop].any()
                if not (confident or consistent or age >= canvas.grid.size):
                    break
                canvas.commit(active[own], tokens[own], confidence[own])
                canvas.final, age = block.stop, 0
                if canvas.holds_stop(block) or block.stop == canvas.answer_end:
                    return

            unsettled = active >= canvas.final
            passed = np.where(sound, ~masked | (confidence >= self.threshold), confidence >= self.keep)
            if (open_masks := sound & masked & unsettled).any() and not passed[first := open_masks.argmax()]:
                passed[first] = True
                canvas.fallbacks += 1
            drafted = unsettled & np.logical_and.accumulate(passed | ~unsettled)
            canvas.commit(active[drafted], tokens[drafted], confidence[drafted])
            canvas.show(active[drafted], top_tokens[drafted], top_confidence[drafted])
            # An end token may have narrowed the window, and left a draft beyond it.
            end = canvas.final + int(drafted.sum())
            if len(withdrawn := np.flatnonzero(~canvas.masked[end : canvas.answer_end]) + end):
                canvas.withdraw(withdrawn)
                canvas.rollbacks += 1

    def in_flight(self, canvas: Canvas) -> list[range]:
        """No block opens after a drafted end token."""
        blocks = [canvas.block_at(canvas.final)]
        while (
            len(blocks) < self.window
            and blocks[-1].stop < canvas.answer_end
            and not canvas.holds_stop(blocks[-1])
        ):
            blocks.append(canvas.block_at(blocks[-1].stop))
        return blocks

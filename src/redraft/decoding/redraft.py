from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats
from redraft.decoding.decoder import Decoder, Read, Steps, quiet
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
    # Narrows the window where a batch leaves no rows free, so that an answer may depend on its batch.
    adaptive: bool = quiet(False)

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold accept keep", 0, 1)
        check_range(self, "window", 1)

    @property
    def adapts(self) -> bool:
        return self.adaptive

    def decode(self, canvas: Canvas) -> Steps:
        age = 0  # of the first block, in forwards
        widest = self.window
        width = 1 if self.adaptive else widest  # the first forward has the prompt to read
        while True:
            if not age and canvas.takes_seed(canvas.final):
                block = canvas.block_at(canvas.final)
                yield from self.reseed(canvas, block)
                if canvas.final == canvas.answer_end or canvas.holds_stop(range(block.start, canvas.final)):
                    return
                if len(block) == 1:
                    continue
            blocks = self.in_flight(canvas, width)
            start, stop = canvas.final, blocks[-1].stop
            active = np.arange(start, stop)
            tokens, confidence, top_tokens, top_confidence, *_ = yield Read(
                range(blocks[0].start, stop), active
            )
            masked, age = canvas.masked[start:stop].copy(), age + 1
            changed = (masked | (tokens != canvas.tokens[start:stop])).nonzero()[0]
            first_change = start + int(changed[0]) if len(changed) else stop

            for block in blocks:
                own = slice(canvas.final - start, block.stop - start)
                consistent = first_change >= block.stop
                if not (consistent or age >= canvas.grid.size or top_confidence[own].min() >= self.accept):
                    break
                canvas.commit(active[own], tokens[own], confidence[own])
                canvas.final, age = block.stop, 0
                if canvas.holds_stop(block) or block.stop == canvas.answer_end:
                    return

            # Through the first block that changed, a prediction saw the earlier blocks as they stay.
            settled, sound = canvas.final - start, canvas.grid.end(first_change) - start
            end = self.draft_length(canvas, masked, confidence, settled, sound)
            if end > settled:
                own = slice(settled, end)
                canvas.commit(
                    active[own], tokens[own], confidence[own], (top_tokens[own], top_confidence[own])
                )
            # The window may have narrowed, and left a draft beyond it.
            self.roll_back(canvas, start + end)
            if self.adaptive:  # it never widens again as the batch empties
                width = widest = int(min(max(canvas.free_rows / canvas.grid.size, 1), widest))

    def draft_length(
        self, canvas: Canvas, masked: NDArray[np.bool_], confidence: Floats, settled: int, sound: int
    ) -> int:
        """The entry at which the draft ends. It starts at `settled`, and from `sound` on is in doubt."""
        if settled == len(masked):
            return settled
        passed = ~masked | (confidence >= self.threshold)
        passed[sound:] = confidence[sound:] >= self.keep
        masks = masked[settled:sound].nonzero()[0]
        if len(masks) and not passed[first := settled + masks[0]]:
            passed[first] = True
            canvas.fallbacks += 1
        return settled + int(np.logical_and.accumulate(passed[settled:]).sum())

    def roll_back(self, canvas: Canvas, end: int) -> None:
        """Drafts are one unbroken run, so there are none past `end` unless there is one at it."""
        if end < canvas.answer_end and not canvas.masked[end]:
            canvas.withdraw(np.flatnonzero(~canvas.masked[end : canvas.answer_end]) + end)
            canvas.rollbacks += 1

    def reseed(self, canvas: Canvas, block: range) -> Steps:
        """The finished text decides the block's first token for good, whatever was drafted there."""
        canvas.withdraw(np.array([block.start]))
        yield from self.seed(canvas, block)
        canvas.final += 1

    def in_flight(self, canvas: Canvas, width: int) -> list[range]:
        """No block opens after a drafted end token."""
        blocks = [canvas.block_at(canvas.final)]
        while (
            len(blocks) < width and blocks[-1].stop < canvas.answer_end and not canvas.holds_stop(blocks[-1])
        ):
            blocks.append(canvas.block_at(blocks[-1].stop))
        return blocks

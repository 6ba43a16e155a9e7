from collections.abc import Collection, Generator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Decoder, Read, Steps, ranks
from redraft.utils.settings import check_range, check_types

MOST_STEPS = 1000  # for a block
MOST_REPICKS = 5


@dataclass(frozen=True)
class Reshape(Decoder):
    """LLaDA2.2: as `edit`, and the model may also delete a position, or split one to make room for a token.

    The block keeps its length: it is cut, or padded with masks.
    """

    name = "reshape"
    revises = True
    uses_edit_tokens = True
    threshold: float = 0.5
    edit_threshold: float = 0.0
    max_post_steps: int = 16
    steps: int = 32

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold edit_threshold", 0, 1)
        check_range(self, "max_post_steps steps", 1, 256)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        active = canvas.masks_in(block)
        original = np.ones(len(active), bool)  # false where an edit made the position
        seen: set[bytes] = set()
        post_steps = 0
        for step in count():
            before, masked = canvas.tokens[active], canvas.masked[active]
            post_steps += not (masked & original).any()
            last = post_steps == self.max_post_steps or step + 1 == MOST_STEPS
            plain = None
            if last:  # which must leave no mask, and so may write no edit token
                plain = dict.fromkeys(range(len(active)), all_but(canvas.model.edit_tokens, canvas))
            sampled, sampled_confidence, top, top_confidence, *_ = yield Read(block, active, allowed=plain)

            filled = masked if last else self.unmask(sampled_confidence, masked, original, step)
            edited = ~masked & (top_confidence > self.edit_threshold) & (top != before)
            tokens = np.select([filled, edited], [sampled, top], before)
            confidence = np.select(
                [filled, edited], [sampled_confidence, top_confidence], canvas.confidence[active]
            )
            if not last:
                yield from self.leave_loop(canvas, block, active, tokens, confidence, seen)

            original = self.apply_edits(canvas, active, tokens, confidence, masked & ~filled, original)
            if last or not (canvas.masked[active].any() or (canvas.tokens[active] != before).any()):
                return

    def unmask(
        self, confidence: Floats, masked: NDArray[np.bool_], original: NDArray[np.bool_], step: int
    ) -> NDArray[np.bool_]:
        """The confident masks, and at least this step's share of the block and as many as edits have made."""
        if step >= self.steps:
            return masked
        share, remainder = divmod(len(masked), self.steps)
        fewest = share + (step < remainder) + (masked & ~original).sum()
        return masked & ((confidence > self.threshold) | (ranks(np.where(masked, confidence, -1)) <= fewest))

    def leave_loop(
        self, canvas: Canvas, block: range, active: Ints, tokens: Ints, confidence: Floats, seen: set[bytes]
    ) -> Generator[Read, Any, None]:
        """If the step would repeat a state, a changed position gets another token, in one more forward."""
        for _ in range(MOST_REPICKS):
            changed = np.flatnonzero(tokens != canvas.tokens[active])
            if tokens.tobytes() not in seen or not len(changed):
                break
            at = canvas.rng.choice(changed)
            other = yield Read(block, active[[at]], allowed={0: all_but([tokens[at]], canvas)}, role="aside")
            pick = other[:2] if canvas.masked[active[at]] else other[2:4]  # only a mask's token is sampled
            [tokens[at]], [confidence[at]] = pick
        seen.add(tokens.tobytes())

    def apply_edits(
        self,
        canvas: Canvas,
        active: Ints,
        tokens: Ints,
        confidence: Floats,
        masked: NDArray[np.bool_],
        original: NDArray[np.bool_],
    ) -> NDArray[np.bool_]:
        """Writes the block without its deletes, and each split as a mask and what its position held before.

        Returns which of the positions are now original.
        """
        delete, split = canvas.model.edit_tokens
        new_mask = (canvas.mask_id, 0.0, True, False)
        cells = []
        for at, *cell in zip(active, tokens, confidence, masked, original, strict=True):
            if cell[0] == split:
                cells += [new_mask, (canvas.tokens[at], canvas.confidence[at], canvas.masked[at], cell[-1])]
            elif cell[0] != delete:
                cells.append(tuple(cell))
        cells = (cells + [new_mask] * len(active))[: len(active)]
        tokens, confidence, masked, original = map(np.array, zip(*cells, strict=True))
        canvas.commit(active[~masked], tokens[~masked], confidence[~masked])
        canvas.withdraw(active[masked])
        return original


def all_but(tokens: Collection[int], canvas: Canvas) -> bytes:
    """In the form of `Read.allowed`."""
    allowed = np.ones(canvas.model.vocab_size, bool)
    allowed[list(tokens)] = False
    return np.packbits(allowed, bitorder="little").tobytes()

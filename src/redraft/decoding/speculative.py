from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.constrained_drafts import copy_within, opening_within
from redraft.decoding.copying import copy_from_context
from redraft.decoding.decoder import Decoder, Steps, quiet
from redraft.decoding.proposal import Guess, Proposal, likeliest_tree, revised_guess
from redraft.decoding.self_speculation import SelfSpeculation
from redraft.decoding.traits import ModelTraits
from redraft.decoding.tree import MOST_NODES, DraftTree
from redraft.decoding.verifying import check, has_ended, next_allowed
from redraft.errors import require
from redraft.utils.settings import check_range, check_types

MOST_FORCED_SLOTS = 3  # with more of its slots taken, a drafter has too few left to pay for its pass
FREE_ROWS_NEEDED = 4  # with fewer for each, a batch's slowest request gains less than drafting costs it


@dataclass(frozen=True)
class Speculative(Decoder):
    """Drafts the next tokens, checks them all in one forward, and keeps those that the model agrees with.

    So the text is `autoregressive`'s, at any temperature. The first guess is copied from the context.
    A drafter, if there is one, revises it in `passes` passes. A diffusion model drafts for itself instead.
    """

    name = "speculative"
    follows_constraint = True
    rows: int = 23  # the most draft tokens in a forward
    adaptive: bool = True  # only as many of them as pay for their time
    passes: int = 1
    hybrid: bool = True  # a later pass sees the last one's tokens blended with the mask, as in SPD
    # For a diffusion model:
    threshold: float = quiet(0.0)  # the confidence at which a draft's token is written. 0 takes one step
    adapter: bool = quiet(True)  # whether drafts use the model's draft adapter, if it has one

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "rows", 0, MOST_NODES)
        check_range(self, "passes", 0, 8)
        check_range(self, "threshold", 0, 1)

    def for_model(self, model: ModelTraits) -> Decoder:
        if model.autoregressive:
            require(
                self.threshold == Speculative.threshold,
                "threshold is for a diffusion model that drafts for itself; leave it out of speculative",
            )
            return self
        require(
            (self.rows, self.passes, self.hybrid)
            == (Speculative.rows, Speculative.passes, Speculative.hybrid),
            "this model drafts for itself, so rows, passes and hybrid do not apply; "
            "set the draft's length with block_size",
        )
        return SelfSpeculation(self.threshold, self.adapter)

    @property
    def adapts(self) -> bool:
        return self.adaptive

    @property
    def draft_passes(self) -> int:
        return self.passes

    def decode(self, canvas: Canvas) -> Steps:
        canvas.append_forced_opening()
        tree, allowed = DraftTree(), next_allowed(canvas)  # the first forward reads the prompt
        while True:
            forced = yield from check(canvas, tree, allowed, "step")
            if has_ended(canvas, forced):
                canvas.append_forced(forced)
                return
            allowed = next_allowed(canvas)
            tree = yield from self.draft(canvas, forced, allowed)
            canvas.append_forced(forced)

    def draft(
        self, canvas: Canvas, forced: list[int], allowed: bytes | None
    ) -> Generator[Guess, Any, DraftTree]:
        """For what follows `forced`. The model has not seen those, so the drafter is shown them."""
        size = min(self.rows, canvas.answer_end - canvas.final - len(forced) - 1)
        if not size or (self.adaptive and canvas.free_rows <= FREE_ROWS_NEEDED):
            return DraftTree()
        text = canvas.tokens[: canvas.final]
        if canvas.constraint and allowed:
            context = np.append(text, forced) if forced else text
            shown = copy = copy_within(context, size, canvas.constraint, allowed)
        else:
            shown = copy = copy_from_context(text, MOST_NODES)
        proposal: Proposal = []
        for _ in range(self.passes if len(forced) <= MOST_FORCED_SLOTS else 0):
            if proposal:
                shown = revised_guess(proposal, shown, self.hybrid)
            guess = Guess(forced + shown.tokens, [1.0] * len(forced) + shown.beliefs)
            answer = yield guess
            if not (proposal := answer[len(forced) :]):
                break
        return likeliest_tree(opening_within(proposal, allowed) if allowed else proposal, shown, copy, size)

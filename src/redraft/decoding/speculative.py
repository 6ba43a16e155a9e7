from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.constrained_drafts import (
    MOST_MASKED_NODES,
    copy_within,
    node_masks,
    opening_within,
    verify,
)
from redraft.decoding.copying import copy_from_context
from redraft.decoding.decoder import Decoder, Read, Steps
from redraft.decoding.proposal import Guess, Proposal, likeliest_tree, revised_guess
from redraft.decoding.tree import MOST_NODES, ROOT, DraftTree
from redraft.utils.settings import check_range, check_types

MOST_FORCED_SLOTS = 3  # with more of its slots taken, a drafter has too few left to pay for its pass


@dataclass(frozen=True)
class Speculative(Decoder):
    """Drafts the next tokens, checks them all in one forward, and keeps those that the model agrees with.

    So the text is `autoregressive`'s, at any temperature. The first guess is copied from the context.
    A drafter, if there is one, revises it in `passes` passes.
    """

    name = "speculative"
    causal = True
    follows_constraint = True
    rows: int = 23  # the most draft tokens in a forward
    adaptive: bool = True  # only as many of them as pay for their time
    passes: int = 1
    hybrid: bool = True  # a later pass sees the last one's tokens blended with the mask, as in SPD

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "rows", 0, MOST_NODES)
        check_range(self, "passes", 0, 8)

    @property
    def adapts(self) -> bool:
        return self.adaptive

    @property
    def draft_passes(self) -> int:
        return self.passes

    def decode(self, canvas: Canvas) -> Steps:
        allowed = None
        if constraint := canvas.constraint:
            canvas.append_forced(constraint.opening(canvas.answer_end - canvas.final))
            allowed = {0: constraint.allowed()}
        tree = DraftTree()  # the first forward has the prompt to read
        while True:
            start = canvas.final
            window = range(start, start + 1 + max(tree.depths, default=0))
            tokens, confidence, *_ = yield Read(window, np.array([start]), tree, allowed=allowed)

            # A row for the root, and one for each node that the engine found room for.
            forced = self.accept(canvas, tree.first(len(tokens) - 1), tokens, confidence)
            ended = not canvas.stop_ids.isdisjoint([int(canvas.tokens[canvas.final - 1]), *forced])
            if ended or canvas.final + len(forced) == canvas.answer_end:
                canvas.append_forced(forced)
                return
            allowed = {0: constraint.allowed()} if constraint else None
            tree = yield from self.draft(canvas, forced, allowed[0] if allowed else None)
            canvas.append_forced(forced)
            if constraint and constraint.alters_samples and allowed:
                tree = tree.first(MOST_MASKED_NODES)
                allowed |= node_masks(tree, constraint)

    def accept(self, canvas: Canvas, tree: DraftTree, tokens: Ints, confidence: Floats) -> list[int]:
        """Writes the confirmed drafts and the model's own next token. Returns those forced after it."""
        if canvas.constraint:
            verdict = verify(tree, tokens.tolist(), confidence.tolist(), canvas, canvas.constraint)
            path, forced = verdict.path, verdict.forced
            canvas.accept(path, np.array(verdict.tokens), np.array(verdict.confidence, np.float32))
        else:
            path, forced = tree.accepted(tokens.tolist(), canvas.stop_ids), []
            rows = [0, *(node + 1 for node in path)]
            canvas.accept(path, tokens[rows], confidence[rows])
        canvas.rejected = tree.best_branch(path[-1] if path else ROOT)
        return forced

    def draft(
        self, canvas: Canvas, forced: list[int], allowed: bytes | None
    ) -> Generator[Guess, Any, DraftTree]:
        """For what follows `forced`. The model has not seen those, so the drafter is shown them."""
        size = min(self.rows, canvas.answer_end - canvas.final - len(forced) - 1)
        if not size or (self.adaptive and not canvas.may_draft):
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

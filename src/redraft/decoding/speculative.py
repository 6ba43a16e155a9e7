from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.copying import copy_from_context
from redraft.decoding.decoder import Decoder, Read, Steps
from redraft.decoding.proposal import Guess, Proposal, likeliest_tree, revised_guess
from redraft.decoding.tree import MOST_NODES, ROOT, DraftTree
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class Speculative(Decoder):
    """Drafts the next tokens, checks them all in one forward, and keeps those that the model agrees with.

    So the text is `autoregressive`'s, at any temperature. The first guess is copied from the context.
    A drafter, if there is one, revises it in `passes` passes.
    """

    name = "speculative"
    causal = True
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
        tree = DraftTree()  # the first forward has the prompt to read
        while True:
            start = canvas.final
            window = range(start, start + 1 + max(tree.depths, default=0))
            tokens, confidence, *_ = yield Read(window, np.array([start]), tree)

            # A row for the root, and one for each node that the engine found room for.
            choices, tree = tokens.tolist(), tree.first(len(tokens) - 1)
            path = tree.accepted(choices, canvas.stop_ids)
            rows = [0, *(node + 1 for node in path)]
            canvas.accept(path, tokens[rows], confidence[rows])
            canvas.rejected = tree.best_branch(path[-1] if path else ROOT)
            if canvas.final == canvas.answer_end or choices[rows[-1]] in canvas.stop_ids:
                return
            tree = yield from self.draft(canvas)

    def draft(self, canvas: Canvas) -> Generator[Guess, Any, DraftTree]:
        size = min(self.rows, canvas.answer_end - canvas.final - 1)
        if not size or (self.adaptive and not canvas.may_draft):
            return DraftTree()
        shown = copy = copy_from_context(canvas.tokens[: canvas.final], MOST_NODES)
        proposal: Proposal = []
        for _ in range(self.passes):
            if proposal:
                shown = revised_guess(proposal, shown, self.hybrid)
            if not (proposal := (yield shown)):
                break
        return likeliest_tree(proposal, shown, copy, size)

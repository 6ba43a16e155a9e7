from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps, or_most_confident
from redraft.decoding.tree import MOST_NODES, DraftTree
from redraft.decoding.verifying import check, has_ended, next_allowed


@dataclass(frozen=True)
class SelfSpeculation(Decoder):
    """`speculative` on a diffusion model: it drafts a block, and then checks it with blocks of one.

    This is Nemotron's self-speculation, and on other models S2D2 (arXiv 2603.25702) with a causal cache.
    """

    name = "speculative"
    follows_constraint = True
    threshold: float
    adapter: bool

    def overhang(self, block_size: int) -> int:
        return max(block_size - 1, MOST_NODES)

    def decode(self, canvas: Canvas) -> Steps:
        canvas.append_forced_opening()
        # A seeded model's block begins with a token that the model chose, which a check of nothing gives.
        draft = DraftTree() if canvas.model.seeded else (yield from self.draft(canvas))
        while True:
            start = canvas.final
            forced = yield from check(canvas, draft, next_allowed(canvas), "check")
            canvas.withdraw(np.arange(canvas.final, canvas.window_from(start).stop))
            ended = has_ended(canvas, forced)
            canvas.append_forced(forced)
            if ended:
                return
            draft = yield from self.draft(canvas)

    def draft(self, canvas: Canvas) -> Generator[Read, Any, DraftTree]:
        """Fills an open block by the threshold rule."""
        model, start = canvas.model, canvas.final
        block = canvas.window_from(start - model.seeded)  # the last token is its seed
        while len(masks := canvas.masks_in(block)):
            tokens, confidence, *_ = yield Read(block, masks, attention="open", adapter=self.adapter)
            chosen = or_most_confident(confidence >= self.threshold, confidence, canvas)
            canvas.commit(masks[chosen], tokens[chosen], confidence[chosen])

        # The check needs a slot for its own token. Without a shift, each draft needs one for a mask too.
        slots = min(MOST_NODES, canvas.length - start - 1)
        most = slots if model.predicts_next else slots // 2
        return DraftTree.chain(canvas.tokens[start : block.stop][:most].tolist())

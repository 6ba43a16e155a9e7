"""Tokens per forward on stored answers. They are the target's own, so it need not run to check a draft."""

from collections.abc import Sequence

import numpy as np
import torch

from redraft.decoding.proposal import Guess, Proposal, likeliest_tree, revised_guess
from redraft.models.drafter import Drafter
from redraft.training.drafter.batch import Batch, TargetParts, windows_of
from redraft.training.drafter.corpus import Corpus


@torch.no_grad()
def tokens_per_forward(
    drafter: Drafter,
    target: TargetParts,
    corpus: Corpus,
    answers: Sequence[int],
    rows: Sequence[int],
    passes: int,
    hybrid: bool = True,
) -> list[float]:
    """What `speculative` would reach with each of `rows`, if it checked that many in every forward."""
    tokens, forwards = 0, np.full(len(rows), len(answers))  # the first forward has no draft
    for index in answers:
        reply = corpus.tokens[index][corpus.prompt_lengths[index] :].tolist()
        tokens += len(reply)
        if windows := windows_of(corpus, [index]):
            batch = Batch(drafter, target, corpus, windows)
            shown = batch.copies
            proposals = batch.propose(*batch.run(shown))
            for _ in range(passes - 1):
                shown = [revised_guess(*each, hybrid) for each in zip(proposals, shown, strict=True)]
                proposals = batch.propose(*batch.run(shown))
            drafts = list(zip(proposals, shown, batch.copies, strict=True))
            forwards += [_forwards(reply, drafts, size) for size in rows]
    return (tokens / forwards).tolist()


def _forwards(reply: list[int], drafts: Sequence[tuple[Proposal, Guess, Guess]], size: int) -> int:
    root = forwards = 0
    while root < len(reply) - 1:
        tree = likeliest_tree(*drafts[root], size)
        choices = [reply[min(root + 1 + depth, len(reply) - 1)] for depth in (0, *tree.depths)]
        root, forwards = root + 1 + len(tree.accepted(choices)), forwards + 1
    return forwards

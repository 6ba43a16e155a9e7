"""Tokens per forward on stored answers. They are the target's own, so it need not run to check a draft."""

from collections.abc import Sequence

import torch

from redraft.decoding.proposal import Proposal, likeliest_tree, revised_guess
from redraft.decoding.speculative import Speculative
from redraft.models.drafter import Drafter
from redraft.training.drafter.batch import Batch, TargetParts, windows_of
from redraft.training.drafter.corpus import Corpus


@torch.no_grad()
def tokens_per_forward(
    drafter: Drafter, target: TargetParts, corpus: Corpus, answers: Sequence[int], decoder: Speculative
) -> float:
    """As `decoder` would reach if it checked `rows` draft tokens in every forward."""
    tokens = forwards = 0
    for index in answers:
        text = corpus.tokens[index].tolist()
        root, forwards = corpus.prompt_lengths[index], forwards + 1
        tokens += len(text) - root
        if not (windows := windows_of(corpus, [index])):
            continue
        batch = Batch(drafter, target, corpus, windows)
        shown = batch.copies
        proposals: list[Proposal] = [[] for _ in shown]
        for number in range(decoder.passes):
            if number:
                shown = [revised_guess(*each, decoder.hybrid) for each in zip(proposals, shown, strict=True)]
            proposals = batch.propose(*batch.run(shown))
        while root < len(text) - 1:
            at = root - corpus.prompt_lengths[index]
            tree = likeliest_tree(proposals[at], shown[at], batch.copies[at], decoder.rows)
            choices = [text[min(root + 1 + depth, len(text) - 1)] for depth in (0, *tree.depths)]
            root, forwards = root + 1 + len(tree.accepted(choices)), forwards + 1
    return tokens / forwards

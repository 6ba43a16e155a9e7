import pytest
import torch

from redraft.models.drafter import CANDIDATES, proposals
from support import golden_llm


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("width", [20, 1024, 1101])
def test_proposals_are_the_likeliest_tokens_with_the_guess_kept_in_the_first_case(width, fused):
    torch.manual_seed(0)
    logits, keep, guessed = 3 * torch.randn(3, 5, 2, width), torch.randn(3, 5), torch.randint(width, (3, 5))
    logits[0, 0, 1, -1] = 20
    vocabularies = torch.stack([torch.randperm(5000)[:width] for _ in range(3)])
    likeliest = golden_llm("sdar", fused=fused).engine.runner.likeliest
    for draft, proposal in enumerate(proposals(logits, keep, guessed, vocabularies, likeliest)):
        for index, slot in enumerate(proposal):
            after_guess, otherwise = logits[draft, index].softmax(dim=-1)
            kept = keep[draft, index].sigmoid()
            after_guess = (1 - kept) * after_guess + kept * (torch.arange(width) == guessed[draft, index])
            for ours, chances in zip(slot, (after_guess, otherwise), strict=True):
                best, columns = chances.topk(CANDIDATES)
                assert ours.tokens == vocabularies[draft, columns].tolist()
                assert ours.chances == pytest.approx(best.tolist(), rel=1e-4)

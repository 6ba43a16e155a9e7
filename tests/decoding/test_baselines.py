"""The decoders that no golden trace covers."""

import numpy as np
import pytest

from redraft import RDD, Dream, Saber
from support import blank_canvas, golden_llm, run_scripted


def test_saber_commits_its_best_two_then_remasks_the_token_whose_confidence_fell_most():
    confidence = [
        [0.9, 0.8, 0.1, 0.1, 0.1, 0.1],  # none beats 1, so the best two; the weaker rise is taken back
        [0.2, 0.9, 0.95, 0.86, 0.1, 0.1],  # three beat the mean of 0.85, and the first has collapsed
        [0.5, 0.9, 0.95, 0.86, 0.6, 0.4],
        [0.5, 0.9, 0.95, 0.86, 0.6, 0.4],
    ]
    trace = run_scripted(Saber(), blank_canvas(1, size=6), lambda step, positions: (7, confidence[step]))
    assert [(step.committed, step.remasked) for step in trace] == [
        ([2], []),
        ([3, 4, 5], [2]),
        ([2, 6], [3]),
        ([3, 7], []),
    ]


def test_entropy_commits_what_is_below_its_threshold_or_else_the_lowest():
    llm, prompt = golden_llm("llada"), [5, 6, 7]
    logits = llm.logits(prompt + [llm.config.mask_id] * 8)[3:]
    logits[:, llm.config.mask_id] = -1e9
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).numpy()
    for threshold, expected in (
        (np.median(entropy), np.flatnonzero(entropy < np.median(entropy))),
        (0, [entropy.argmin()]),
    ):
        [result] = llm.generate([prompt], decoder=f"entropy:threshold={threshold}", max_tokens=8, trace=True)
        assert result.trace[0].committed == [3 + index for index in expected]


@pytest.mark.parametrize("decoder", [Dream(5, "origin"), Saber()])
def test_dream_and_saber_take_a_bidirectional_answer_whole_and_uncached(decoder, fed_spans):
    [result] = golden_llm("dream").generate(
        [[1, 2, 3]], decoder=decoder, max_tokens=20, ignore_eos=True, trace=True
    )
    assert {(span.start, span.stop) for span in fed_spans} == {(0, 23)}
    assert len(result.trace[0].tokens) == len(result.token_ids) == 20


def test_rdds_ablation_remasks_as_many_tokens_but_not_the_doubtful_ones():
    def remasked(random):
        canvas = blank_canvas(2, size=32)
        canvas.commit(np.arange(2, 34), 7, np.repeat([0.0, 1.0], 16))
        RDD(random=random).reopen(canvas, range(2, 34))
        return canvas.masks_in(range(2, 34)).tolist()

    assert remasked(False) == list(range(2, 18))
    assert len(remasked(True)) == 16 and remasked(True) != remasked(False)

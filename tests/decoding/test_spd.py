import pytest

from redraft import SPD
from support import MASK, blank_canvas, run_scripted


def test_promotes_the_confident_prefix_or_without_that_switch_every_confident_mask():
    def script(step, positions):
        return 7, [0.6, 0.7, 0.2, 0.8]

    assert run_scripted(SPD(), blank_canvas(1), script)[0].committed == [2, 3]
    assert run_scripted(SPD(prefix=False), blank_canvas(1), script)[0].committed == [2, 3, 5]


def test_promoted_tokens_are_revised_whatever_the_confidence():
    steps = [([1, 1, 1, 1], 0.6), ([1, 2, 1, 1], 0.1), ([1, 2, 1, 1], 0.1)]
    trace = run_scripted(SPD(), blank_canvas(1), lambda step, positions: steps[step])
    assert [step.revised for step in trace] == [[], [3], []]


@pytest.mark.parametrize(("hybrid", "belief"), [(True, 0.75), (False, 1)])
def test_the_model_sees_soft_tokens_inside_a_block_and_hard_ones_after_it(hybrid, belief):
    canvas, seen = blank_canvas(2), []

    def script(step, positions):
        seen.append(canvas.beliefs[2:6].tolist())
        return 7, 0.75

    run_scripted(SPD(hybrid=hybrid), canvas, script)
    assert seen == [[0] * 4, [belief] * 4, [1] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("decoder", "confidence", "forwards"),
    [
        (SPD(), 0.95, 1),
        (SPD(accept=None), 0.95, 2),
        (SPD(), 0.6, 2),
        (SPD(consistency=False), 0.6, 4),
        (SPD(threshold=0.99), 0.95, 1),
        (SPD(), 0.1, 4),
    ],
)
def test_exits_and_none_leaves_a_mask(decoder, confidence, forwards):
    canvas = blank_canvas(1)
    assert len(run_scripted(decoder, canvas, lambda step, positions: (7, confidence))) == forwards
    assert MASK not in canvas.tokens


def test_an_end_token_that_is_revised_away_does_not_stop():
    canvas = blank_canvas(2, stop_ids=[0])
    run_scripted(SPD(), canvas, lambda step, positions: (7 if step else 0, 0.6))
    assert canvas.tokens[2:].tolist() == [7] * 8

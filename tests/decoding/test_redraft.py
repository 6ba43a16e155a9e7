import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from redraft import SPD, Redraft
from support import MASK, blank_canvas, run_scripted


def scripted(*steps):
    """Each step gives one (token, confidence) for each block of 4 in the window."""
    return lambda step, positions: tuple(np.repeat(column, 4) for column in zip(*steps[step], strict=True))


def test_the_forward_that_checks_one_block_drafts_the_next():
    script = scripted([(7, 0.6), (0, 0.1)], [(7, 0.6), (8, 0.6)], [(8, 0.6), (9, 0.95)])
    canvas = blank_canvas(3)
    assert len(run_scripted(Redraft(), canvas, script)) == 3
    assert canvas.tokens[2:].tolist() == [7] * 4 + [8] * 4 + [9] * 4
    assert (
        len(
            run_scripted(
                SPD(), blank_canvas(3), lambda step, positions: (7, np.where(positions < 10, 0.6, 0.95))
            )
        )
        == 5
    )


def test_a_failed_check_rolls_a_doubtful_draft_back_and_keeps_a_confident_one():
    def after_the_check(confidence):
        canvas = blank_canvas(2)
        script = scripted([(7, 0.6), (8, 0.8)], [(6, 0.6), (8, confidence)], [(6, 1), (8, 1)])
        return run_scripted(Redraft(), canvas, script)[1], canvas

    step, canvas = after_the_check(0.3)
    assert step.remasked == [6, 7, 8, 9] and canvas.rollbacks == 1 and not canvas.remasks.any()
    step, canvas = after_the_check(0.8)
    assert step.tokens[-4:] == [8] * 4 and not canvas.rollbacks


def test_a_block_that_repeats_itself_does_not_retire_behind_one_that_changed():
    script = scripted([(7, 0.6), (8, 0.8)], [(6, 0.95), (8, 0.8)], [(5, 0.95)])
    canvas = blank_canvas(2)
    assert len(run_scripted(Redraft(), canvas, script)) == 3 and canvas.tokens[-1] == 5


def test_nothing_opens_after_a_drafted_end_token():
    trace = run_scripted(Redraft(), blank_canvas(4, stop_ids=[7]), scripted([(7, 0.6), (8, 0.1)], [(7, 0.6)]))
    assert [len(step.tokens) for step in trace] == [8, 4]


@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 1), st.integers(1, 4), st.booleans())
def test_it_ends_within_a_blocks_length_of_forwards_a_block_and_never_touches_final_text(
    seed, threshold, keep, window, stops
):
    rng, canvas, finals = np.random.default_rng(seed), blank_canvas(5, stop_ids=[0] * stops), []

    def noisy(step, positions):
        finals.append(canvas.tokens[: canvas.final].tolist())
        return rng.choice(3, len(positions), p=[0.05, 0.75, 0.2]), rng.random(len(positions)) ** 0.3

    assert len(run_scripted(Redraft(threshold, keep=keep, window=window), canvas, noisy)) <= 5 * 4
    answer = canvas.tokens[: canvas.final].tolist()
    assert MASK not in answer and (canvas.final == 22 or 0 in answer)
    assert all(answer[: len(final)] == final for final in finals)
    assert (canvas.beliefs[: canvas.final] == 1).all()


def test_an_adaptive_window_is_as_wide_as_rows_are_free():
    def widths(decoder, free_rows):
        canvas = blank_canvas(4)
        canvas.free_rows = free_rows
        return [len(step.tokens) for step in run_scripted(decoder, canvas, lambda *_: (7, 0.95))]

    assert widths(Redraft(window=3, adaptive=True), 0.5) == [4, 4, 4, 4]
    assert widths(Redraft(window=3, adaptive=True), 9) == [4, 8, 4]
    assert widths(Redraft(window=3, adaptive=True), np.inf) == [4, 12]
    assert widths(Redraft(window=3), 0.5) == [12, 4]
    assert str(Redraft()) == "redraft:threshold=0.5,accept=0.9,keep=0.7,window=2"

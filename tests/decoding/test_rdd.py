import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft import RDD
from redraft.decoding.commit_rules import CommitRule
from support import MASK, blank_canvas, golden_llm, random_prompts, run_scripted


def by_step(*confidences):
    """Step n predicts token 10 + n everywhere, with its confidence, or the last one given."""
    return lambda step, positions: (10 + step, confidences[min(step, len(confidences) - 1)])


def noisy_model(seed):
    def script(step, positions):
        rng = np.random.default_rng([seed, step])
        return rng.integers(0, 50, len(positions)), rng.random(len(positions)) ** rng.choice([0.05, 1, 8])

    return script


def forward_bound(size, blocks, rollbacks):
    return sum(size + r + size * r * (r + 1) // 2 for r in (min(rollbacks, k) for k in range(blocks)))


def test_stagnation_reopens_the_doubtful_tokens_of_the_block_before():
    # Block 0 takes two sure tokens, then two by fallback at confidence 0. Block 1 takes one, then stalls.
    script = by_step([1, 0, 1, 0], 0, 0, [0, 0, 1, 0], 0, 1)
    canvas = blank_canvas(2)
    trace = run_scripted(RDD(), canvas, script)

    assert [step.rollback for step in trace] == [False] * 4 + [True, False]
    assert [step.fallback for step in trace] == [False, True, True, False, False, False]
    assert (trace[4].start, trace[4].remasked, trace[4].committed) == (2, [3, 5], [])
    assert trace[4].tokens == [10, None, 10, None, None, None, 13, None]
    assert canvas.tokens[2:].tolist() == [10, 15, 10, 15, 15, 15, 13, 15]


def test_the_threshold_counts_the_masks_not_the_rank():
    trace = run_scripted(RDD(), blank_canvas(1), by_step([0.9, 0.78, 0.6, 0.3], 1))
    assert trace[0].committed == [2]


@pytest.mark.parametrize(("sensitivity", "share"), [(0, 0), (1, 0.4), (2, 0.64)])
def test_remasking_probability(sensitivity, share):
    size = 2000
    decoder = RDD(factor=size, sensitivity=sensitivity)
    trace = run_scripted(decoder, blank_canvas(2, size), by_step(0.6, 0, 1))
    assert trace[1].rollback
    assert len(trace[1].remasked) / size == pytest.approx(share, abs=0.03)


def test_the_recovery_factor_holds_from_a_rollback_until_the_window_is_full():
    # At four masks, 0.6 passes under a factor of 4 but not under 0.5.
    script = by_step(1, 0, 0.6, 1, 0.6)
    trace = run_scripted(RDD(factor=4, recovery_factor=0.5), blank_canvas(3), script)
    assert [len(step.committed) for step in trace] == [4, 0, 1, 3, 4]


def test_a_rollback_may_put_the_end_token_in_the_reopened_block():
    canvas = blank_canvas(4, stop_ids=[15])
    run_scripted(RDD(), canvas, by_step(0, 0, 0, 0, 0, [1] * 4 + [0] * 4, 1))
    assert canvas.tokens[2] == 15
    assert canvas.final == 10


@pytest.mark.parametrize("rollbacks", [0, 1, 3])
def test_a_hopeless_model_costs_no_more_than_the_bound(rollbacks):
    trace = run_scripted(RDD(factor=0.5, rollbacks=rollbacks), blank_canvas(8, 32), by_step(0))
    assert len(trace) <= forward_bound(32, 8, rollbacks)
    if rollbacks == 1:
        assert len(trace) == 487


@given(
    seed=st.integers(0, 2**32),
    size=st.integers(1, 8),
    blocks=st.integers(1, 5),
    decoder=st.builds(RDD, st.floats(0, 4), st.none() | st.floats(0, 1), st.integers(0, 4), st.floats(0, 3)),
    anchored=st.booleans(),
)
def test_any_model_terminates_within_the_bound_and_final_tokens_never_change(
    seed, size, blocks, decoder, anchored
):
    canvas, model = blank_canvas(blocks, size, seed=seed, anchored=anchored), noisy_model(seed)
    finals = []

    def script(step, positions):
        finals.append(canvas.tokens[: canvas.final].tolist())
        return model(step, positions)

    trace = run_scripted(decoder, canvas, script)
    assert len(trace) <= forward_bound(size, blocks, decoder.rollbacks)
    assert all(step.rollback != bool(step.committed) for step in trace)
    assert canvas.rollbacks <= sum(min(decoder.rollbacks, k) for k in range(blocks))
    assert MASK not in canvas.tokens
    assert all(canvas.tokens[: len(final)].tolist() == final for final in finals)


@given(seed=st.integers(0, 2**32), factor=st.floats(0, 4), anchored=st.booleans())
def test_without_rollbacks_it_is_its_plain_rule(seed, factor, anchored):
    class PlainRule(CommitRule):
        def select(self, confidence, masks, steps_left):
            return confidence >= 1 - factor / (len(confidence) + 1)

    ours, plain = (
        run_scripted(decoder, blank_canvas(3, 6, anchored=anchored), noisy_model(seed))
        for decoder in (RDD(factor, rollbacks=0), PlainRule())
    )
    assert ours == plain


@pytest.mark.parametrize("family", ["llada2_moe", "sdar"])
def test_the_block_causal_cache_stays_exact_through_rollbacks(family):
    options = {"decoder": RDD(factor=0.1, rollbacks=2), "max_tokens": 40, "ignore_eos": True}
    cached, uncached = (
        golden_llm(family).generate(random_prompts(4), cache=c, **options) for c in ("dual", "none")
    )
    assert sum(result.rollbacks for result in cached) > 4
    assert cached == uncached


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_rollback_refreshes_a_bidirectional_cache(family, cache, fed_spans):
    options = {"decoder": RDD(factor=0.05), "max_tokens": 32, "ignore_eos": True, "trace": True}
    [result] = golden_llm(family).generate([[5, 6, 7]], cache=cache, **options)
    after_rollbacks = [fed_spans[index + 1] for index, step in enumerate(result.trace) if step.rollback]
    assert after_rollbacks
    assert all((span.start, span.stop) == (0, 35) for span in after_rollbacks)
    assert any(span.start > 0 for span in fed_spans)

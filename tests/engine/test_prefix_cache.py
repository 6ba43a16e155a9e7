from itertools import permutations

import pytest

from redraft import LLM, Options
from support import DECODERS, GOLDEN, golden_llm, run

SYSTEM = list(range(43))


def fresh(family="llada2_moe", **settings):
    return LLM(GOLDEN / family, block_size=8, **settings)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("family", "settings"), [("llada2_moe", {}), ("dream", {"attention": "block_causal"})]
)
def test_warm_equals_cold_turn_after_turn(family, settings, decoder):
    warm, cold = fresh(family, **settings), golden_llm(family, prefix_cache=False, **settings)
    prompt, cached = SYSTEM, []
    for turn in range(3):
        [ours], [theirs] = (
            llm.generate([prompt], decoder=decoder, max_tokens=29, ignore_eos=True) for llm in (warm, cold)
        )
        assert ours == theirs and not theirs.cached_tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
        cached.append(ours.cached_tokens)
        prompt = [*prompt, *ours.token_ids, turn]
    assert cached[0] == 0 and len(SYSTEM) < cached[1] < cached[2]
    kept = [entry.tokens.tolist() for entry in warm.engine.scheduler.prefixes.entries]
    assert kept and not any(shorter == longer[: len(shorter)] for shorter, longer in permutations(kept, 2))


def test_shared_blocks_are_not_fed_again(fed_spans):
    llm = fresh()
    llm.generate([[*SYSTEM, 1]], max_tokens=1)
    fed_spans.clear()
    [result] = llm.generate([[*SYSTEM, 2]], max_tokens=1)
    assert result.cached_tokens == min(span.start for span in fed_spans) == 40


@pytest.mark.parametrize("decoder", ["spd", "rdd:factor=0.05,rollbacks=2"])
def test_a_request_cancelled_at_any_step_leaves_only_finished_blocks(decoder):
    options = Options(decoder=decoder, max_tokens=40, ignore_eos=True)
    cold = golden_llm("llada2_moe", prefix_cache=False)
    [whole] = run(cold, [(SYSTEM, options)])
    for steps in range(1, whole.steps, 3):
        llm = fresh()
        llm.engine.add(request := llm.request(SYSTEM, options))
        for _ in range(steps):
            llm.engine.step()
        llm.engine.cancel([request])
        [kept] = llm.engine.scheduler.prefixes.entries
        assert (
            len(kept.tokens) % 8 == 0
            and kept.tokens.tolist() == (SYSTEM + whole.token_ids)[: len(kept.tokens)]
        )
        job = [(request.canvas.tokens[: request.read.window.stop].tolist(), Options(max_tokens=8))]
        assert run(llm, job)[0].logprobs == pytest.approx(run(cold, job)[0].logprobs, abs=1e-3)


def test_only_the_same_grid_is_shared_and_bidirectional_models_share_nothing():
    llm = fresh("a2d_qwen3", attention="block_causal")  # whose blocks count from the prompt's end
    cases = [(SYSTEM, 8), ([*SYSTEM, 1], 8), (SYSTEM, 4), (SYSTEM + [1] * 8, 8)]
    assert [llm.generate([ids], max_tokens=1, block_size=size)[0].cached_tokens for ids, size in cases] == [
        0,
        0,
        0,
        43,
    ]
    llm = fresh("llada")
    assert [llm.generate([SYSTEM], max_tokens=1)[0].cached_tokens for _ in range(2)] == [0, 0]


def test_cached_prefixes_give_way_to_requests():
    llm = fresh(kv_tokens=128)
    llm.generate([SYSTEM], max_tokens=1)
    assert llm.engine.scheduler.prefixes.entries
    assert len(llm.generate([[1]], max_tokens=127, ignore_eos=True)[0].token_ids) == 127

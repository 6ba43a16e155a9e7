import pytest

from redraft import LLM, Options
from redraft.kernels import PAGE
from support import GOLDEN, golden_llm, mixed_jobs, run


def test_short_answers_hold_only_the_pages_that_they_use():
    """By default each may run to 2,048 tokens, or here to the end of the context."""
    llm = LLM("tiny", kv_tokens=4096)
    scheduler, running = llm.engine.scheduler, []
    question = "Sam has {} stamps. He loses 12. Then he buys 5 more. How many are left?"
    requests = [
        llm.request([{"role": "user", "content": question.format(20 + n)}], Options()) for n in range(24)
    ]
    for request in requests:
        request.on_step = lambda _: running.append(len(scheduler.running))
    list(llm.run(requests))
    assert max(running) >= 4 * (4096 // requests[0].canvas.length)


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"), [("llada2_moe", {}), ("dream", {"attention": "block_causal"})]
)
def test_a_preempted_request_resumes_with_the_same_tokens(family, settings, prefix_cache):
    small = LLM(GOLDEN / family, block_size=8, kv_tokens=160, prefix_cache=prefix_cache, **settings)
    jobs = [
        (prompt, Options(**vars(options) | {"max_tokens": 90, "ignore_eos": True}))
        for prompt, options in mixed_jobs(12)
    ]
    assert run(small, jobs) == run(golden_llm(family, **settings), jobs)
    assert small.engine.scheduler.preemptions >= 3
    small.reset_prefix_cache()
    assert small.engine.scheduler.pages.free == 5


def test_a_shared_prefix_is_held_once():
    llm, system = LLM(GOLDEN / "llada2_moe", block_size=8), list(range(3 * PAGE + 8))
    llm.generate([system], max_tokens=1)
    requests = [llm.request([*system, last], Options(max_tokens=16, decoder="vanilla")) for last in range(6)]
    for request in requests:
        llm.engine.add(request)
    llm.engine.step()
    assert len({page for request in requests for page in request.pages}) == 3 + 6


def test_many_small_batches_touch_no_more_pages_than_are_alive():
    llm, highest = LLM(GOLDEN / "llada2_moe", block_size=8), 0
    for turn in range(60):
        requests = [
            llm.request([turn, index] * 10, Options(decoder="vanilla:steps=1", stop=tuple("etaoin")))
            for index in range(4)
        ]
        list(llm.run(requests))
        highest = max(highest, *(page for request in requests for page in request.pages))
    assert highest < (64 + 4) * 3  # the cached prefixes, and one batch


def test_the_features_cache_is_paid_for_in_pages():
    llm = LLM(GOLDEN / "llada", block_size=8, kv_tokens=512)
    for cache, running in [("dual", 6), ("features", 1)]:
        requests = [llm.request([1] * 16, Options(max_tokens=48, cache=cache)) for _ in range(6)]
        for request in requests:
            llm.engine.add(request)
        assert len(llm.engine.step()) == running
        llm.engine.cancel(requests)

from concurrent.futures import ThreadPoolExecutor

import pytest

from redraft import LLM, Options, RedraftError
from support import DECODERS, FAMILIES, GOLDEN, edited_copy, golden_llm, mixed_jobs, random_prompts, run


def is_idle(llm):
    scheduler = llm.engine.scheduler
    return scheduler.free_tokens == scheduler.kv_tokens and not scheduler.running and not scheduler.waiting


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_gets_the_same_answer_alone_and_in_any_batch(family, device):
    llm, jobs = golden_llm(family, device=device), mixed_jobs(12)
    alone = [run(llm, [job])[0] for job in jobs]
    assert run(llm, jobs) == alone
    assert run(llm, jobs[::-1]) == alone[::-1]
    assert is_idle(llm)


def test_eight_threads_get_what_they_would_one_at_a_time():
    llm, jobs = golden_llm("llada2_moe"), mixed_jobs(8)
    alone = [run(llm, [job]) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(3):
            assert list(pool.map(lambda job: run(llm, [job]), jobs)) == alone
    assert is_idle(llm)


def test_a_fast_request_does_not_wait_for_a_slow_one():
    llm = golden_llm("llada2_moe", block_size=32)
    slow, fast = (
        llm.request([1] * 32, Options(max_tokens=96, decoder=f"vanilla:steps={steps}", ignore_eos=True))
        for steps in (32, 2)
    )
    index, result = next(llm.run([slow, fast]))
    assert (index, result.forwards, slow.forwards) == (1, 6, 6)


@pytest.mark.parametrize("family", ["sdar", "llada"])
def test_requests_wait_when_kv_memory_is_full_and_reused_slots_leak_nothing(family):
    small, jobs = golden_llm(family, kv_tokens=120), mixed_jobs(12)
    requests = [small.request(*job) for job in jobs]
    for request in requests:
        small.engine.add(request)
    small.engine.step()
    assert small.engine.scheduler.waiting
    while not is_idle(small):
        pages = [page for request in small.engine.scheduler.running for page in request.pages]
        assert len(pages) == len(set(pages)) and max(pages, default=0) < 4
        small.engine.step()
    assert [request.result() for request in requests] == run(golden_llm(family), jobs)


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(RedraftError, match="kv_tokens"):
        golden_llm("sdar", kv_tokens=120).generate([[1]], max_tokens=200)


def test_a_full_step_starves_nobody(monkeypatch):
    llm = golden_llm("llada")
    monkeypatch.setattr(llm.engine.scheduler, "step_tokens", 1)
    requests = [llm.request([1, 2], Options(max_tokens=8, decoder="vanilla")) for _ in range(3)]
    next(llm.run(requests))
    assert [request.forwards for request in requests] == [8, 7, 7]


def test_cancelling_returns_memory_even_after_a_rollback():
    llm = golden_llm("llada2_moe")
    options = {"decoder": "rdd:factor=0.05", "max_tokens": 64, "ignore_eos": True}
    cold = llm.generate([[3, 4, 5]], **options)
    stream = llm.stream([3, 4, 5], **options)
    next(stream)
    assert llm.engine.scheduler.running[0].canvas.rollbacks
    stream.close()
    assert is_idle(llm)
    assert llm.generate([[3, 4, 5]], **options) == cold


def test_a_stream_collected_in_mid_step_disturbs_no_other(monkeypatch):
    llm, options = golden_llm("sdar", prefix_cache=False), {"max_tokens": 40, "ignore_eos": True}
    [expected] = llm.generate(["hello"], **options)
    kept, abandoned = llm.stream("hello", **options), llm.stream("another", **options)
    first, _, predict = next(kept), next(abandoned), llm.engine.runner.predict
    monkeypatch.setattr(llm.engine.runner, "predict", lambda batch: abandoned.close() or predict(batch))
    assert first + "".join(kept) == expected.text
    assert is_idle(llm)


def test_a_bad_request_fails_alone_before_decoding_and_by_name(fed_spans):
    llm = golden_llm("sdar")
    options = {"max_tokens": 24, "ignore_eos": True}
    [expected] = llm.generate(["hello"], **options)
    stream = llm.stream("hello", **options)
    first, forwards = next(stream), len(fed_spans)
    with pytest.raises(RedraftError, match="mirostat"):
        llm.generate(["other"], mirostat=1)
    with pytest.raises(RedraftError, match="token ids"):
        llm.generate(["fine"] * 100 + [[10**6]])
    assert len(fed_spans) == forwards
    assert first + "".join(stream) == expected.text


def test_a_request_that_fails_midway_disturbs_no_other(tmp_path):
    def poison(weights):
        weights["model.embed_tokens.weight"][77] = float("nan")

    llm = LLM(edited_copy("sdar", tmp_path / "model", tensors=poison), device="cpu")
    [expected] = llm.generate([[1, 2]], max_tokens=4)
    bad = llm.request([77], Options(max_tokens=8))
    llm.engine.add(bad)
    assert llm.generate([[1, 2]], max_tokens=4) == [expected]
    with pytest.raises(RedraftError, match="not finite"):
        bad.result()
    assert is_idle(llm)


@pytest.mark.parametrize("grid", ["absolute", "prompt_end"])
@pytest.mark.parametrize("family", ["sdar", "dream"])
@pytest.mark.parametrize("decoder", DECODERS)
def test_the_block_causal_cache_is_exact_also_with_a_shift(family, grid, decoder):
    llm = golden_llm(family, attention="block_causal", grid=grid)
    options = {"decoder": decoder, "max_tokens": 20, "ignore_eos": True}
    assert llm.generate(random_prompts(3), **options) == llm.generate(
        random_prompts(3), cache="none", **options
    )


def test_a_long_prompt_is_prefilled_in_a_few_forwards(tmp_path):
    folder = edited_copy("sdar", tmp_path / "model", {"max_position_embeddings": 8192})
    llm = LLM(folder, device="cpu", prefix_cache=False)  # each prompt begins with the one before
    for length, prefills in ((2047, 0), (2048, 1), (4200, 2)):
        prompt = [index % 100 for index in range(length)]
        [result] = llm.generate([prompt], max_tokens=4, decoder="vanilla:steps=1", ignore_eos=True)
        assert result.forwards - result.steps == prefills
    [uncached] = llm.generate(
        [prompt], max_tokens=4, decoder="vanilla:steps=1", ignore_eos=True, cache="none"
    )
    assert uncached.token_ids == result.token_ids


def test_memory_for_logits_does_not_grow_with_the_batch(tmp_path):
    def widen(weights):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = weights[name].repeat(1821, 1)[: 2**18].clone()

    llm = LLM(
        edited_copy("sdar", tmp_path / "model", {"vocab_size": 2**18}, widen), device="cpu", block_size=32
    )
    sizes = []
    llm.engine.runner.model.head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    largest = []
    for batch in (3, 12):
        llm.generate([[1] * 32] * batch, max_tokens=32, decoder="vanilla:steps=1")
        largest.append(max(sizes))
    assert largest[0] == largest[1] <= 2**24


def test_unknown_settings_are_refused():
    for settings, message in [
        ({"dtpye": "float32"}, "did you mean 'dtype'"),
        ({"dtype": "int3"}, "unknown dtype"),
        ({"device": "tpu9"}, "unknown device"),
        ({"device": "cuda:99"}, "no device"),
        ({"attention": "causal"}, "attention must be"),
        ({"block_size": 0}, "block_size"),
        ({"kv_tokens": 10**14}, "fewer kv_tokens"),
    ]:
        with pytest.raises(RedraftError, match=message):
            LLM(GOLDEN / "sdar", **settings)

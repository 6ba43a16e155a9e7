"""Nemotron and Fast-dLLM v2, whose blocks start with a seed, under every decoder of masks."""

import re
from dataclasses import replace

import pytest

from redraft import LLM, Options, RedraftError, Threshold
from redraft.engine.request import Request
from support import DECODERS, GOLDEN, SEEDED, golden_llm, golden_traces, mixed_jobs, random_prompts, run


def next_token(llm, text):
    logits = llm.logits(text)[-1]
    logits[llm.config.mask_id] = -1e9
    return int(logits.argmax())


@pytest.mark.parametrize("family", SEEDED)
def test_a_batch_that_shares_prefixes_and_is_preempted_decodes_as_without_any_cache(family):
    opening = random_prompts(1, seed=3, longest=2)[0] * 35
    jobs = [(opening + prompt[:9], options) for prompt, options in mixed_jobs(len(DECODERS))]
    jobs += [(opening, Options(20, decoder)) for decoder in ("speculative", "threshold:sub_block=3")]
    oracle = golden_llm(family, fused=False)
    expected = [run(oracle, [(prompt, replace(options, cache="none"))])[0] for prompt, options in jobs]

    llm = LLM(GOLDEN / family, device="cpu", block_size=8, kv_tokens=256)
    results = run(llm, jobs)
    assert results == expected
    assert llm.engine.scheduler.preemptions and any(result.cached_tokens for result in results)
    assert any(
        result.rollbacks
        for result, (_, options) in zip(results, jobs, strict=True)
        if "rdd" in options.decoder
    )


@pytest.mark.parametrize("family", SEEDED)
def test_every_decoder_starts_a_block_with_the_finished_texts_own_next_token(family, monkeypatch):
    llm, prompt, advance, seeds = golden_llm(family), list(range(20, 36)), Request.advance, set()

    def checking(request, span, prediction):
        canvas, start = request.canvas, request.read.window.start
        if request.read.role == "step":
            assert not canvas.masked[start]
        else:
            assert prediction.tokens.tolist() == [next_token(llm, canvas.tokens[:start].tolist())]
            seeds.add((str(request.decoder), start))
        advance(request, span, prediction)

    monkeypatch.setattr(Request, "advance", checking)
    run(llm, [(prompt, Options(16, decoder, ignore_eos=True)) for decoder in DECODERS])
    assert sum(start == 16 for _, start in seeds) == len(DECODERS)
    assert (
        sum(start == 24 for _, start in seeds) >= len(DECODERS) - 1
    )  # redraft may finish two blocks at once


@pytest.mark.parametrize("family", SEEDED)
def test_blocks_of_one_are_seeds_alone(family):
    llm, options = golden_llm(family), {"block_size": 1, "max_tokens": 5, "ignore_eos": True}
    [expected] = llm.generate([[5, 6, 7]], decoder="autoregressive", **options)
    for decoder in [*DECODERS, "speculative"]:
        *_, last = llm.drafts([5, 6, 7], decoder=decoder, **options)
        assert (last.result.token_ids, last.result.steps) == (expected.token_ids, 0)


@pytest.mark.parametrize("family", SEEDED)
def test_every_decoder_keeps_to_a_constraint(family):
    pattern, prompts = "[a-z]{2,5} and the [0-9]{3}(, [a-f]{4})?", random_prompts(len(DECODERS))
    jobs = [(ids, Options(40, each, regex=pattern)) for ids, each in zip(prompts, DECODERS, strict=True)]
    results = run(golden_llm(family), jobs)
    assert all(re.fullmatch(pattern, each.text) and each.finish_reason == "stop" for each in results)
    assert results == run(golden_llm(family), [(ids, replace(each, cache="none")) for ids, each in jobs])


def test_sub_blocks_are_filled_in_order_on_any_family_and_leave_other_specs_as_they_were():
    for family in ("llada", "sdar", "nemotron"):
        [result] = golden_llm(family).generate(
            [list(range(20, 28))],
            decoder="threshold:threshold=0,sub_block=3",
            max_tokens=8,
            trace=True,
            ignore_eos=True,
        )
        assert [step.committed for step in result.trace] == [[8, 9, 10], [11, 12, 13], [14, 15]]
    assert str(Threshold()) == "threshold:threshold=0.9"
    assert str(Threshold(None, sub_block=4)) == "threshold:threshold=none,sub_block=4"


def test_the_dual_cache_feeds_sub_blocks_only_when_it_is_asked_for(fed_spans):
    [trace] = [each for each in golden_traces("fast_dllm_v2")["traces"] if each["params"]["cache"] == "dual"]
    llm, params = golden_llm("fast_dllm_v2"), trace["params"]
    options = {"decoder": "threshold:sub_block=4", "block_size": 16, "max_tokens": params["gen_length"]}
    llm.generate([trace["prompt_ids"]], cache="dual", **options)
    assert [[span.start, span.stop] for span in fed_spans if span.stop - span.start == 4] == [
        step["fed"] for step in trace["steps"] if step["fed"][1] - step["fed"][0] == 4
    ]
    assert llm.generate([trace["prompt_ids"]], **options) == llm.generate(
        [trace["prompt_ids"]], cache="none", **options
    )


@pytest.mark.parametrize(
    ("family", "decoder", "message"),
    [
        ("diffusion_gemma", "rdd", "random tokens, and rdd needs masks"),
        ("diffusion_gemma", "speculative", "left to right"),
        ("nemotron", "entropy_bound", "was not trained to"),
        ("nemotron", "reshape", "delete and split tokens"),
        ("nemotron", "speculative:rows=4", "block_size"),
        ("llada", "speculative", "both directions"),
        ("fast_dllm_v2", "autoregressive", "decodes blocks"),
    ],
)
def test_a_decoder_that_cannot_apply_says_why(family, decoder, message):
    with pytest.raises(RedraftError, match=message):
        golden_llm(family).generate([[1, 2]], decoder=decoder)

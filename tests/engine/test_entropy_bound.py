"""DiffusionGemma's sampler with its own draws. test_golden.py replays the published ones."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from redraft import LLM, EntropyBound, Options, RedraftError
from redraft.engine.grammar import compile_constraint
from support import GOLDEN, golden_llm, random_prompts, run

BRIEF = EntropyBound(steps=4)
PROMPT = list(range(300, 311))
CHAT = [{"role": "user", "content": "Is it warm?"}]
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Rome"], "type": "string"}, "hourly": {"type": "boolean"}},
        "required": ["city", "hourly"],
    },
}


@pytest.fixture
def llm():
    return golden_llm("diffusion_gemma")


def answer(llm, **options):
    [result] = llm.generate([PROMPT], **{"decoder": BRIEF, "max_tokens": 16, "ignore_eos": True} | options)
    return result


def test_a_batch_that_shares_prefixes_and_is_preempted_decodes_as_without_any_cache(llm):
    jobs = [
        (
            [300] * 21 + prompt[:9],
            Options(40 + index, BRIEF, temperature=index / 3, seed=index, ignore_eos=True),
        )
        for index, prompt in enumerate(random_prompts(6))
    ]
    expected = [run(llm, [(prompt, replace(options, cache="none"))])[0] for prompt, options in jobs]
    crowded = LLM(GOLDEN / "diffusion_gemma", device="cpu", kv_tokens=192)
    results = run(crowded, jobs)
    assert results == expected and crowded.engine.scheduler.preemptions
    assert 21 in [result.cached_tokens for result in results]


def test_a_finished_block_rides_with_the_next_ones_first_step(llm, fed_spans):
    result = answer(llm, prefix_cache=False)
    assert result.forwards == result.steps == 8
    fed = [(span.start, span.open_from, span.stop) for span in fed_spans]
    assert fed == [(0, 11, 19), *[(11, 11, 19)] * 3, (11, 19, 27), *[(19, 19, 27)] * 3]


def test_each_step_draws_its_samples_afresh(llm):
    samples = []

    class Noting(EntropyBound):
        def sampled(self, canvas, prediction):
            samples.append(prediction.tokens)
            return prediction.tokens

    answer(llm, decoder=Noting(steps=2, t_max=100, t_min=100), max_tokens=8)
    assert (samples[0] != samples[1]).sum() >= 7


def test_the_requests_temperature(llm):
    def texts(**options):
        return {tuple(answer(llm, **options).token_ids) for _ in range(3)}

    assert len(texts()) == len(texts(temperature=0.7, seed=3)) == 1 and len(texts(temperature=0.7)) > 1
    assert answer(llm, temperature=1, seed=0) == answer(llm) != answer(llm, seed=1)
    assert answer(llm, temperature=2, seed=0) == answer(llm, decoder=replace(BRIEF, t_max=1.6, t_min=0.8))
    assert answer(llm, temperature=0.3, seed=0) != answer(llm)


def test_streams_drafts_logprobs_and_penalties(llm):
    options = {"decoder": BRIEF, "max_tokens": 13, "ignore_eos": True}
    result, drafts = answer(llm, top_logprobs=2, **options), list(llm.drafts(PROMPT, **options))
    assert "".join(llm.stream(PROMPT, **options)) == drafts[-1].text == result.text
    assert len(drafts) == result.steps and len(result.token_ids) == 13
    assert {each.text is None for each in drafts[0].pending} == {True, False}
    assert [top[0][0] for top in result.top_logprobs] == result.token_ids
    np.testing.assert_allclose([top[0][1] for top in result.top_logprobs], result.logprobs, atol=1e-4)
    assert not set(result.token_ids) & set(
        answer(llm, logit_bias=dict.fromkeys(result.token_ids, -100)).token_ids
    )
    repeating = answer(llm, repetition_penalty=0.01, **options).token_ids
    assert set(repeating) <= set(PROMPT) and not set(result.token_ids) <= set(PROMPT)


@pytest.mark.parametrize("seed", range(3))
def test_constraints_and_tools(llm, seed):
    options = {"decoder": BRIEF, "max_tokens": 80, "seed": seed, "temperature": seed / 2}
    [result] = llm.chat(CHAT, regex=(pattern := "[a-c]{11} and then [0-9]{2}"), **options)
    assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"
    assert result.forwards <= 3 * BRIEF.steps + len(result.token_ids)
    [result] = llm.chat(CHAT, json_schema=WEATHER["parameters"], **options)
    assert json.loads(result.text).keys() == {"city", "hourly"}
    tools = {"tools": [{"type": "function", "function": WEATHER}], "parallel_tool_calls": False}
    [result] = llm.chat(CHAT, tool_choice="required", **tools, **options)
    [call] = result.tool_calls
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Rome") and not result.text


@pytest.mark.parametrize("thinking", [False, True])
def test_a_constrained_answer_may_follow_a_thought_if_thinking_is_on(llm, thinking):
    options = Options(choices=("yes", "no"), chat_template_kwargs={"enable_thinking": thinking})
    reply = llm.tokenizer.encode_rendered("<|channel>thought\nWell.<channel|>yes")
    constraint = compile_constraint(options, llm.checkpoint, llm.encode(CHAT, options), None)
    assert constraint.extend(reply) == len(reply) * thinking


def test_an_image_is_refused_and_its_token_stays_text(llm):
    for message in (
        {"content": [{"type": "image", "url": "cat.png"}]},
        {"content": "a", "images": ["cat.png"]},
    ):
        with pytest.raises(RedraftError, match=r"an image .* text alone"):
            llm.chat([{"role": "user"} | message])
    typed = " ".join(llm.tokenizer.special.values())
    ids = llm.tokenizer.encode_chat([{"role": "user", "content": typed}])
    assert typed in llm.tokenizer.decode(ids)

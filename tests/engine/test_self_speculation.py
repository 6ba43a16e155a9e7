"""A diffusion model that drafts for itself writes what it would write one token at a time."""

import numpy as np
import pytest

from redraft import LLM
from support import golden_llm, random_prompts
from third_party import CHAT

SETTINGS = [
    {},
    {"temperature": 0.9, "seed": 5, "top_k": 20},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "top_logprobs": 2},
    {"regex": "[a-f]{2,6} is the [a-z ]+"},
    {"regex": "[a-z]+, [0-9]+", "temperature": 1.0, "top_p": 0.8, "seed": 1},
]


@pytest.mark.parametrize("family", ["nemotron", "fast_dllm_v2", "sdar", "llada2_moe"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_the_text_is_that_of_blocks_of_one(family, settings):
    llm, prompts, options = golden_llm(family), random_prompts(2), settings | {"max_tokens": 13}
    plain = (
        {"decoder": "autoregressive"} if family == "nemotron" else {"decoder": "threshold", "block_size": 1}
    )
    expected = llm.generate(prompts, **plain, **options)
    for decoder, block_size in [("speculative", 40), ("speculative:threshold=0.5,adapter=false", 4)]:
        results = llm.generate(prompts, decoder=decoder, block_size=block_size, **options)
        for ours, theirs in zip(results, expected, strict=True):
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)
            np.testing.assert_allclose(ours.top_logprobs or 0, theirs.top_logprobs or 0, atol=1e-3)


@pytest.mark.parametrize("family", ["nemotron", "sdar"])
@pytest.mark.parametrize("room", [1, 2, 9])
def test_it_writes_up_to_the_end_of_the_context(family, room):
    llm = golden_llm(family)
    prompt = [20] * (llm.config.context - room)
    [ours], [theirs] = (
        llm.generate([prompt], ignore_eos=True, trace=True, **each)
        for each in ({"decoder": "speculative"}, {"decoder": "threshold", "block_size": 1})
    )
    assert len(ours.token_ids) == room and ours.token_ids == theirs.token_ids


def test_a_trained_model_confirms_most_of_its_drafts_and_the_views_show_both_forwards():
    llm = LLM("tiny")
    drafts = list(llm.drafts(CHAT, decoder="speculative"))
    result = drafts[-1].result
    assert result.text == llm.chat(CHAT, decoder="threshold", block_size=1)[0].text
    assert len(drafts) == result.forwards == 2 * result.steps == 2 * len(result.trace)
    assert len(result.token_ids) > 3 * result.forwards
    assert [draft.step.accepted for draft in drafts[1::2]] == [step.accepted for step in result.trace]
    assert all(draft.pending and not draft.step.accepted for draft in drafts[::2])
    assert "".join(llm.stream(CHAT, decoder="speculative")) == result.text

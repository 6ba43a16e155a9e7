"""Penalties, biases and the other options that act on logits, against their definitions."""

from collections import Counter

import pytest
import torch

from redraft import LLM, RedraftError
from support import golden_llm

PROMPT = [5, 6, 7, 8] * 3
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.7}


def penalised(logits, answer, bias):
    logits = logits.clone()
    for token in {*PROMPT, *answer}:
        logits[token] = logits[token] / 1.3 if logits[token] > 0 else logits[token] * 1.3
    for token, count in Counter(answer).items():
        logits[token] -= 0.4 - 0.7 * count
    for token, added in bias.items():
        logits[token] += added
    return logits


@pytest.mark.parametrize("decoder", ["autoregressive", "speculative:adaptive=false"])
def test_penalties_biases_and_top_logprobs_follow_their_definitions(llama, decoder):
    llm, bias = LLM(llama, device="cpu"), {7: 2.0, 90: -100.0}
    [result] = llm.generate(
        [PROMPT],
        decoder=decoder,
        max_tokens=40,
        ignore_eos=True,
        logit_bias=bias,
        top_logprobs=3,
        **PENALTIES,
    )
    answer = result.token_ids
    assert (result.forwards < 40) == (decoder != "autoregressive")
    for at, logits in enumerate(llm.logits(PROMPT + answer)[len(PROMPT) - 1 : -1]):
        logprobs, tokens = penalised(logits, answer[:at], bias).log_softmax(-1).topk(3)
        assert [token for token, _ in result.top_logprobs[at]] == tokens.tolist() and answer[at] == tokens[0]
        assert [each for _, each in result.top_logprobs[at]] == pytest.approx(logprobs.tolist(), abs=1e-3)


@pytest.mark.parametrize("decoder", ["threshold", "spd", "edit", "rdd"])
def test_a_diffusion_decoder_takes_them_too(decoder):
    llm, options = golden_llm("llada2_moe"), {"decoder": decoder, "max_tokens": 16, "ignore_eos": True}
    [plain] = llm.generate([PROMPT], top_logprobs=2, **options)
    assert [each[0][0] for each in plain.top_logprobs] == plain.token_ids
    assert [each[0][1] for each in plain.top_logprobs] == pytest.approx(plain.logprobs, abs=1e-4)
    [banned] = llm.generate([PROMPT], logit_bias=dict.fromkeys(map(str, plain.token_ids), -100), **options)
    assert not {*banned.token_ids} & {*plain.token_ids}
    favoured, spread = (
        llm.generate([PROMPT], logit_bias={9: 100}, repetition_penalty=penalty, **options)[0].token_ids.count(
            9
        )
        for penalty in (1, 100)
    )
    assert favoured == 16 > spread


def test_min_p_keeps_the_tokens_near_the_best_and_n_draws_with_a_seed_each(llama):
    llm, options = LLM(llama), {"max_tokens": 1, "temperature": 2.0, "min_p": 0.6, "ignore_eos": True}
    chances = torch.softmax(llm.logits(PROMPT)[-1] / 2, dim=-1)
    results = llm.generate([PROMPT, [1]], n=200, seed=3, **options)
    near = (chances >= 0.6 * chances.max()).nonzero()[:, 0].tolist()
    assert len(results) == 400 and len(near) > 1
    assert {result.token_ids[0] for result in results[:200]} == set(near)
    assert results[207] == llm.generate([[1]], seed=10, **options)[0]


def test_stop_token_ids(llama):
    for llm in (LLM(llama), golden_llm("sdar")):
        [whole] = llm.generate([PROMPT], max_tokens=20, ignore_eos=True)
        stop = whole.token_ids[9]
        [cut] = llm.generate([PROMPT], max_tokens=20, ignore_eos=True, stop_token_ids=[stop])
        assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[: whole.token_ids.index(stop)], "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {"a": 1}}, {"logit_bias": {1: 101}}, {"logit_bias": {10**6: 1}}, {"logit_bias": [1]},
        {"stop_token_ids": [-1]}, {"min_p": 2}, {"repetition_penalty": 0}, {"presence_penalty": 3},
        {"top_logprobs": 21}, {"n": 0},
    ],
    ids=str,
)  # fmt: skip
def test_refusals(options):
    with pytest.raises(RedraftError, match=next(iter(options))):
        golden_llm("sdar").generate([PROMPT], **options)

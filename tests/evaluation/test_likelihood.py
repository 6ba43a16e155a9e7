"""`loglikelihood` against transformers where it is exact, and against its definition where it is a bound."""

from itertools import permutations
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from redraft import RedraftError
from redraft.evaluation.denoising import logits_at
from redraft.evaluation.harness import RedraftLM
from redraft.evaluation.likelihood import Likelihood
from support import GOLDEN, golden_llm, random_llama

PROMPT, TARGET = [5, 9, 17, 3, 40, 41], [7, 30, 2, 11]


def asked(*arguments):
    return [SimpleNamespace(args=arguments)]


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """The harness's model, and transformers' log-likelihood of `ids[start:]` under the same weights."""
    reference = random_llama(folder := tmp_path_factory.mktemp("causal"))

    @torch.no_grad()
    def exact(ids, start):
        logprobs = reference(torch.tensor([ids])).logits[0].log_softmax(dim=-1)
        return sum(logprobs[index - 1, ids[index]].item() for index in range(start, len(ids)))

    return RedraftLM(str(folder), device="cpu", dtype="float32", max_length=16), exact


def test_a_causal_model_is_scored_exactly_and_loses_the_start_of_a_long_prompt(causal):
    model, exact = causal
    encode = model.llm.tokenizer.encode
    for context in ("a b ", "x y z " * 9):
        ids, length = encode(context + "c d")[-17:], len(encode(" c d"))
        [(score, greedy)] = model.loglikelihood(asked(context, "c d"))
        assert score == pytest.approx(exact(ids, len(ids) - length), abs=1e-3) and not greedy


def test_an_empty_context_a_join_inside_a_token_and_an_empty_continuation(causal):
    model, exact = causal
    encode, end = model.llm.tokenizer.encode, model._opening_id
    assert model.loglikelihood(asked("", "a b"))[0][0] == pytest.approx(
        exact([end, *encode("a b")], 1), abs=1e-3
    )
    assert len(encode("the")) < len(encode("t") + encode("he"))
    joined = exact(encode("t") + encode("he"), 1)
    assert model.loglikelihood(asked("t", "he"))[0][0] == pytest.approx(joined, abs=1e-3)
    assert model.loglikelihood(asked("a", "")) == [(0, True)]
    with pytest.raises(RedraftError, match="does not fit"):
        model.loglikelihood(asked("a", " x" * 20))


def test_a_rolling_score_predicts_every_token_once(causal):
    model, exact = causal
    ids = [model._opening_id, *model.llm.tokenizer.encode(text := "x1y2z3" * 4)]
    assert len(ids) == 25
    expected = exact(ids[:17], 1) + exact(ids[-17:], 9)
    assert model.loglikelihood_rolling(asked(text)) == pytest.approx([expected], abs=1e-3)


def in_order(llm, text, order):
    """The log-probability of unmasking these positions of `text` one after another."""
    total = 0
    for step, position in enumerate(order):
        fed = [llm.config.mask_id if index in order[step:] else token for index, token in enumerate(text)]
        total += llm.logits(fed)[position - llm.config.shift].log_softmax(dim=-1)[text[position]].item()
    return total


@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "fast_dllm_v2"])
def test_the_bound_is_the_mean_over_all_orders_of_unmasking(family):
    llm, text = golden_llm(family), PROMPT + TARGET
    if llm.config.attention == "full":
        blocks = [(text, range(6, 10))]
    else:
        blocks = [(text[:8], range(6, 8)), (text + [llm.config.mask_id] * 6, range(8, 10))]
    if llm.config.seeded:  # the seed comes first, in any order
        blocks[1:] = [(blocks[1][0], [position]) for position in (8, 9)]
    exact = sum(fmean(in_order(llm, fed, order) for order in permutations(own)) for fed, own in blocks)
    estimate, _ = Likelihood(llm, samples=8000).score(PROMPT, TARGET, False)
    assert estimate == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("family", ["llada", "sdar", "fast_dllm_v2", "nemotron", None])
def test_only_what_greedy_decoding_writes_is_called_greedy(family, causal):
    llm = golden_llm(family) if family else causal[0].llm
    options = {"cache": "none", "block_size": 10} if family == "llada" else {}
    options |= {"decoder": "autoregressive" if family == "nemotron" else "vanilla"} if family else {}
    [result] = llm.generate([PROMPT], max_tokens=10, ignore_eos=True, **options)
    likelihood, written = Likelihood(llm, samples=1), result.token_ids
    assert likelihood.score(PROMPT, written, True)[1]
    assert not likelihood.score(PROMPT, [*written[:-1], written[-1] ^ 1], True)[1]


def test_nemotron_is_scored_exactly_by_its_causal_rows():
    llm = golden_llm("nemotron")
    logprobs = llm.logits(PROMPT + TARGET).log_softmax(dim=-1)[len(PROMPT) - 1 :]
    exact = sum(row[token].item() for row, token in zip(logprobs, TARGET, strict=False))
    assert Likelihood(llm, samples=1).score(PROMPT, TARGET, False)[0] == pytest.approx(exact, abs=1e-3)


def test_diffusion_gemma_is_scored_by_its_open_rows_under_random_tokens():
    llm, golden = (
        golden_llm("diffusion_gemma"),
        load_file(GOLDEN / "diffusion_gemma" / "expected.safetensors"),
    )
    prompt, block = golden["input_ids"][0].tolist(), golden["canvas_ids"][0].tolist()
    logits = logits_at(llm, np.array(prompt + block), np.arange(len(block)) + len(prompt), len(prompt))
    torch.testing.assert_close(logits, golden["logits"][0], atol=1e-3, rtol=0)

    single = golden_llm("diffusion_gemma", block_size=1)
    under_each = [
        logits_at(single, np.array([2, 300, noise]), np.array([2]), 2).log_softmax(dim=-1)[0, 310].item()
        for noise in range(0, llm.config.vocab_size, 2)
    ]
    assert Likelihood(single, 200).score([2, 300], [310], False)[0] == pytest.approx(
        fmean(under_each), rel=0.1
    )


def test_the_harness_picks_the_right_choice_with_a_diffusion_model():
    model = RedraftLM("tiny-base", mc_num=4, cfg=0.0, is_check_greedy=False)
    question = "Mia has 14 apples. She buys 9 more. Then she gives 5 to Tom. How many are left?"
    context = model.apply_chat_template([{"role": "user", "content": question}])
    [[(right, _)], [(wrong, _)]] = (
        model.loglikelihood(asked(context, f"First, Mia has {count} apples.")) for count in (14, 41)
    )
    assert wrong < right < 0

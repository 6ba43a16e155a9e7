"""Drafting changes how many forwards an answer takes, and never the answer."""

import json
import shutil
from itertools import cycle

import numpy as np
import pytest
import torch

from redraft import LLM, Options, RedraftError
from redraft.decoding.speculative import FREE_ROWS_NEEDED
from redraft.decoding.tree import ROOT, DraftTree
from redraft.engine.draft_budget import DraftBudget
from support import GOLDEN, random_llama, random_prompts, run

DRAFTING = [
    "speculative",
    "speculative:adaptive=false,rows=31",
    "speculative:adaptive=false,passes=0",
    "speculative:adaptive=false,rows=3,passes=3",
    "speculative:passes=2,hybrid=false",
]


def jobs_with(decoders):
    settings = zip(random_prompts(15, longest=70), cycle(decoders), cycle([0, 0.8, 0]), strict=False)
    return [
        (
            prompt,
            Options(
                1 + 6 * index, decoder, temperature=heat, seed=index, top_p=0.9, ignore_eos=index % 2 == 0
            ),
        )
        for index, (prompt, decoder, heat) in enumerate(settings)
    ]


def answers(results):
    return [(each.token_ids, each.text, each.finish_reason) for each in results]


@pytest.mark.parametrize(
    "settings",
    [{}, {"fused": False}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"kv_tokens": 192}],
    ids=str,
)
def test_the_tokens_are_the_targets_own_alone_and_batched(llama, drafter, settings):
    llm, jobs = LLM(llama, device="cpu", drafter=drafter, **settings), jobs_with(DRAFTING)
    plain, drafted = run(llm, jobs_with(["autoregressive"])), run(llm, jobs)
    assert answers(drafted) == answers(plain) == answers(run(llm, [job])[0] for job in jobs)
    for ours, theirs in zip(drafted, plain, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
    assert sum(each.forwards for each in drafted) < 0.85 * sum(each.forwards for each in plain)
    assert not any(each.draft_forwards for each in [*plain, *drafted[2::5]])
    assert all(
        each.forwards < each.draft_forwards <= 3 * each.forwards
        for each in drafted[3::5]
        if each.forwards > 3
    )


def test_greedy_drafting_equals_transformers(tmp_path):
    model = random_llama(tmp_path, model_type="qwen3")
    llm, prompt = LLM(tmp_path), [5, 6, 7, 8] * 6
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=60, min_new_tokens=60, do_sample=False)
    [result] = llm.generate([prompt], max_tokens=60)
    assert llm.decoder.name == "speculative" and len(result.token_ids) > 20
    assert result.token_ids == expected[0, len(prompt) :][: len(result.token_ids)].tolist()


def test_streams_stop_strings_traces_and_the_prefix_cache(llama, drafter):
    llm, prompt = LLM(llama, drafter=drafter), list(range(45))
    options = {"max_tokens": 80, "ignore_eos": True, "decoder": "speculative:adaptive=false"}
    [whole] = llm.generate([prompt], trace=True, **options)
    assert "".join(llm.stream(prompt, **options)) == whole.text
    assert [at for step in whole.trace for at in step.committed] == list(range(45, 125))
    assert len(whole.trace) == whole.forwards == len(list(llm.drafts(prompt, **options))) < 80
    for start in range(10, 40, 7):
        stop = whole.text[start : start + 3]
        assert llm.generate([prompt], stop=stop, **options)[0].text == whole.text.partition(stop)[0]
    # The keys and values of accepted drafts must have reached their places for a later turn to use them.
    llm.generate([prompt], **options)
    [warm], [cold] = (
        llm.generate([prompt + whole.token_ids], prefix_cache=on, **options) for on in (True, False)
    )
    assert warm.cached_tokens == 124 and warm.token_ids == cold.token_ids


def test_a_drafter_knows_its_target_by_the_weights(llama, drafter, tmp_path):
    assert LLM(shutil.copytree(llama, tmp_path / "renamed"), drafter=drafter).engine.drafter
    assert not LLM(llama).engine.drafter
    random_llama(tmp_path / llama.name, seed=1)
    for other in (tmp_path / llama.name, GOLDEN / "llada"):
        with pytest.raises(RedraftError, match="trained for other weights"):
            LLM(other, drafter=drafter)


def test_refusals(llama, drafter, tmp_path):
    cut, later = (shutil.copytree(drafter, tmp_path / name) for name in ("cut", "later"))
    (cut / "drafter.safetensors").write_bytes(b"1234")
    (later / "drafter.json").write_text(json.dumps({"format_version": 2}))
    for given, message in [
        (cut, "damaged"),
        (later, "upgrade"),
        (llama, "no drafter.json"),
        ("nowhere", "no drafter"),
    ]:
        with pytest.raises(RedraftError, match=message):
            LLM(llama, drafter=given)
    with pytest.raises(RedraftError, match="one device"):
        LLM(llama, drafter=drafter, tensor_parallel=2)
    with pytest.raises(RedraftError, match="is for autoregressive models"):
        LLM("tiny").generate(["a"], decoder="autoregressive")
    with pytest.raises(RedraftError, match=r'--model tiny, or LLM\("tiny"\)'):
        LLM(llama).generate(["a"], decoder="spd")


@pytest.mark.parametrize(
    ("free_rows", "requests", "checked"),
    [(20, 1, range(8, 24)), (4, 1, range(2, 6)), (20, 8, range(8, 25)), (20, 64, [0])],
)
def test_the_draft_is_as_long_as_rows_are_cheap(llama, free_rows, requests, checked):
    llm, budget, tree = LLM(llama), DraftBudget("cpu"), DraftTree()
    budget.rounds = 3  # not one of those that probe
    budget.target.observe(1, 1.0)
    budget.target.observe(400, 400 / free_rows)
    for chance in 0.65 / np.arange(1, 24):
        tree.add(ROOT, 0, chance)
    batch = [llm.request([1], Options()) for _ in range(requests)]
    for request in batch:
        request.read = request.read._replace(tree=tree)
    spans = [span for _, span in budget.add_drafts([(request, request.next_span()) for request in batch])]
    assert sum(len(span.tree or ()) for span in spans) in checked
    assert (budget.free_rows_each(requests) > FREE_ROWS_NEEDED) == (requests < 8)
    for seconds, pays in [(5.0, False), (0.02, requests < 64)]:
        budget.drafter.observe(requests, seconds)
        assert budget.allows_drafter(requests, 1) == pays

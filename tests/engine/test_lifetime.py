"""Replacing a live engine's weights, and closing it."""

import weakref

import pytest
from safetensors.torch import load_file

from redraft import LLM, Options, RedraftError
from support import GOLDEN, random_llama

PROMPT, OPTIONS = list(range(40)), {"max_tokens": 12, "ignore_eos": True, "decoder": "autoregressive"}


@pytest.mark.parametrize("settings", [{}, {"fused": False}, {"quantize": "int8"}], ids=str)
def test_new_weights_answer_as_if_freshly_loaded(llama, tmp_path, settings):
    trained = random_llama(tmp_path, seed=1)
    llm, fresh = LLM(llama, **settings), LLM(tmp_path, **settings)
    before = llm.generate([PROMPT], **OPTIONS)
    running = llm.request(PROMPT, Options(**OPTIONS))
    llm.engine.add(running)
    llm.engine.step()

    llm.update_weights(trained.state_dict())
    for parameter in trained.parameters():
        parameter.data.zero_()  # training goes on, and must not reach the engine
    assert llm.generate([PROMPT], **OPTIONS) == fresh.generate([PROMPT], **OPTIONS) != before
    first, *rest = running.result().token_ids
    assert first == before[0].token_ids[0]
    assert rest == fresh.generate([[*PROMPT, first]], **OPTIONS)[0].token_ids[:11]

    llm.update_weights(llama)
    assert llm.generate([PROMPT], **OPTIONS) == before


def test_weights_that_do_not_fit_change_nothing(llama):
    llm, tensors = LLM(llama), load_file(llama / "model.safetensors")
    before, norm = llm.generate([PROMPT], **OPTIONS), tensors.pop("model.norm.weight")
    for source, message in [
        (tensors, "lacks tensor model.norm.weight"),
        (tensors | {"model.norm.weight": norm[:3]}, "has shape"),
        (tensors | {"model.norm.weight": 1}, "must be a tensor"),
        (GOLDEN / "llada", "another architecture"),
        (3, "give a checkpoint"),
    ]:
        with pytest.raises(RedraftError, match=message):
            llm.update_weights(source)
    assert llm.generate([PROMPT], **OPTIONS) == before


def test_closing_frees_the_model_and_refuses_later_calls(llama, drafter):
    with LLM(llama, drafter=drafter) as llm:
        stream = llm.drafts(PROMPT, **OPTIONS)
        next(stream)
        held = [
            weakref.ref(each)
            for each in (llm.engine.runner.model, llm.engine.runner.pool, llm.engine.drafter)
        ]
    assert [each() for each in held] == [None] * 3
    for call in (lambda: llm.generate(["a"]), lambda: llm.logits([1]), lambda: list(stream)):
        with pytest.raises(RedraftError, match="has been closed"):
            call()
    llm.close()

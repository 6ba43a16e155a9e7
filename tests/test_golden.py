"""Logits and decoding traces against those of the authors' code: see golden/README.md."""

import pytest
import torch
from safetensors.torch import load_file

from redraft.decoding import SPD, Factor, Threshold, Vanilla
from support import FAMILIES, GOLDEN, golden_llm, golden_traces


def decoder_for(trace):
    params = trace["params"]
    match trace["algorithm"]:
        case "fixed":
            blocks = params["gen_length"] // params["block_length"]
            return Vanilla(params.get("steps_per_block") or params["steps"] // blocks)
        case "threshold" | "dream_threshold":
            return Threshold(params["threshold"])
        case "factor":
            return Factor(params["factor"])
        case "spd":
            return SPD(params["threshold"])


TRACES = [
    pytest.param(family, trace, id=f"{family}-{trace['name']}")
    for family in FAMILIES
    for trace in golden_traces(family)["traces"]
    if decoder_for(trace)
]


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        *((family, {"block_size": 4 if family == "sdar" else 8}, "logits") for family in FAMILIES),
        ("a2d_qwen3", {"attention": "block_causal"}, "logits_block_causal"),
    ],
)
def test_logits(family, settings, key, device):
    expected = load_file(GOLDEN / family / "expected.safetensors")
    llm = golden_llm(family, device=device, **settings)
    for ids, logits in zip(expected["input_ids"], expected[key], strict=True):
        torch.testing.assert_close(llm.logits(ids), logits, atol=1e-3, rtol=0)


def test_hybrid_embedding():
    expected = load_file(GOLDEN / "llada2_moe" / "expected.safetensors")
    embedding = golden_llm("llada2_moe").engine.runner.model.embedding
    mixed = embedding(expected["soft_token_ids"], expected["soft_confidence"])
    torch.testing.assert_close(mixed, expected["soft_embeddings"], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("family", "trace"), TRACES)
def test_trace(family, trace, device):
    params, prompt = trace["params"], trace["prompt_ids"]
    llm = golden_llm(family, device=device, attention=params.get("attention"))
    [result] = llm.generate(
        [prompt],
        decoder=decoder_for(trace),
        max_tokens=params["gen_length"],
        block_size=params["block_length"],
        cache=None if params["cache"] == "block" else params["cache"],
        trace=True,
    )

    assert result.steps == trace["num_steps"]
    assert result.forwards <= trace["num_forwards"]
    for ours, theirs in zip(result.trace, trace["steps"], strict=True):
        tokens = [llm.config.mask_id if token is None else token for token in ours.tokens]
        assert prompt[theirs["start"] : ours.start] + tokens == theirs["tokens"]
    output, eos = trace["output_ids"][: params["gen_length"]], golden_traces(family)["special_ids"]["eos"]
    assert result.token_ids == (output[: output.index(eos)] if eos in output else output)
    assert result.finish_reason == ("stop" if eos in output else "length")


@pytest.mark.parametrize("family", FAMILIES)
def test_chat_template_and_special_ids(family):
    llm, golden = golden_llm(family), golden_traces(family)
    example, ids = golden["chat_example"], golden["special_ids"]
    assert llm.tokenizer.render_chat(example["messages"]) == example["text"]
    assert llm.tokenizer.encode_chat(example["messages"]) == example["ids"]
    assert llm.config.mask_id == ids["mask"]
    assert llm.checkpoint.stop_ids[0] == ids["end_of_turn"]
    assert ids["eos"] in llm.checkpoint.stop_ids
    assert llm.config.shift == golden["logit_shift"]
    assert llm.config.attention == golden["expected_attention"]["kind"]

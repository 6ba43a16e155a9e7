"""Logits and decoding traces against those of the authors' code: see golden/README.md."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from support import ALL_FAMILIES, FAMILIES, GOLDEN, golden_llm, golden_traces
from traces import TRACES, check_trace


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        *((family, {"block_size": 4 if family == "sdar" else 8}, "logits") for family in FAMILIES),
        ("a2d_qwen3", {"attention": "block_causal"}, "logits_block_causal"),
        ("nemotron", {}, "logits_causal"),
        ("fast_dllm_v2", {"block_size": None}, "logits"),
        ("diffusion_gemma", {}, "encoder_logits"),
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


@pytest.mark.parametrize("name", TRACES)
def test_trace(name, device):
    check_trace(name, partial(golden_llm, device=device))


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_chat_template_and_special_ids(family):
    llm, golden = golden_llm(family), golden_traces(family)
    example, ids = golden["chat_example"], golden["special_ids"]
    assert llm.tokenizer.render_chat(example["messages"]) == example["text"]
    assert llm.tokenizer.encode_chat(example["messages"]) == example["ids"]
    assert llm.config.mask_id == ids.get("mask")
    assert llm.config.mask_id is None or llm.config.mask_id in llm.tokenizer.special
    assert llm.checkpoint.stop_ids[0] == ids["end_of_turn"]
    assert ids["eos"] in llm.checkpoint.stop_ids
    assert llm.config.shift == (golden["logit_shift"] is True)
    kind = golden["expected_attention"]["kind"]
    assert llm.config.causal_context == kind.startswith("causal")
    assert llm.config.attention == ("block_causal" if llm.config.causal_context else kind)


def test_diffusion_gemmas_chat_with_tools_and_thinking():
    tokenizer, example = (
        golden_llm("diffusion_gemma").tokenizer,
        golden_traces("diffusion_gemma")["tool_chat_example"],
    )
    assert tokenizer.chat_template.render(example["messages"], example["options"]) == example["text"]
    assert tokenizer.encode_chat(example["messages"], example["options"]) == example["ids"]

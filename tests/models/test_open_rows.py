"""The families whose rows are causal or open, against their fixtures and transformers' own classes."""

import pytest
import torch
from safetensors.torch import load_file

from open_rows import open_logits
from redraft import LLM
from support import GOLDEN, golden_llm, random_diffusion_gemma

BACK_ENDS = pytest.mark.parametrize("fused", [False, True])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@BACK_ENDS
def test_diffusion_gemma_canvas(fused):
    expected = load_file(GOLDEN / "diffusion_gemma" / "expected.safetensors")
    llm = golden_llm("diffusion_gemma", fused=fused)
    for row, (context, canvas) in enumerate(zip(expected["input_ids"], expected["canvas_ids"], strict=True)):
        assert_close(open_logits(llm, context, canvas), expected["logits"][row])
        assert_close(open_logits(llm, context[:3], canvas), expected["logits_short_context"][row])
        previous = expected["self_conditioning_logits"][row]
        assert_close(open_logits(llm, context, canvas, previous), expected["logits_self_conditioned"][row])


@BACK_ENDS
@pytest.mark.parametrize(("adapter", "key"), [(False, "logits"), (True, "logits_lora")])
def test_nemotron_open_rows(fused, adapter, key):
    expected = load_file(GOLDEN / "nemotron" / "expected.safetensors")
    llm = golden_llm("nemotron", fused=fused)
    for ids, logits in zip(expected["input_ids"], expected[key], strict=True):
        assert_close(open_logits(llm, ids[:24], ids[24:], adapter=adapter), logits[24:])


@BACK_ENDS
def test_diffusion_gemma_against_transformers(fused, tmp_path):
    """Another shape than the fixture's, as transformers saves it, with a context longer than the window."""
    theirs = random_diffusion_gemma(tmp_path)
    generator = torch.Generator().manual_seed(0)
    context, canvas = (torch.randint(20, 400, (1, length), generator=generator) for length in (45, 6))
    previous = 3 * torch.randn(1, 6, 421, generator=generator)
    with torch.no_grad():
        expected = theirs(
            input_ids=context, decoder_input_ids=canvas, self_conditioning_logits=previous
        ).logits
    llm = LLM(tmp_path, device="cpu", fused=fused)
    assert_close(open_logits(llm, context[0], canvas[0], previous[0]), expected[0])


@BACK_ENDS
def test_soft_embeddings_are_made_a_few_rows_at_a_time_and_dropped_with_their_request(fused, monkeypatch):
    llm = golden_llm("diffusion_gemma", fused=fused)
    runner, options = (
        llm.engine.runner,
        {"max_tokens": 80, "block_size": 80, "decoder": "entropy_bound:steps=3"},
    )
    [whole] = llm.generate([[5, 6, 7]], **options)
    rows, soft_embed = [], runner.ops.soft_embed
    monkeypatch.setattr(runner, "logits_at_once", 1)
    monkeypatch.setattr(
        runner.ops, "soft_embed", lambda table, p: rows.append(len(p)) or soft_embed(table, p)
    )
    assert [each.token_ids for each in llm.generate([[5, 6, 7]] * 3, **options)] == [whole.token_ids] * 3
    assert max(rows) == 32
    llm.generate([[5]], **options)
    assert len(runner.soft_embeddings._held) == 1


@BACK_ENDS
@pytest.mark.parametrize("family", ["diffusion_gemma", "nemotron", "fast_dllm_v2"])
def test_quantised_models_stay_near_their_logits_and_decode(family, fused):
    ids = list(range(20, 52))
    exact = golden_llm(family).logits(ids)
    for mode, least in (("int8", 0.99), ("int4", 0.8)):
        llm = LLM(GOLDEN / family, device="cpu", quantize=mode, fused=fused)
        assert torch.cosine_similarity(llm.logits(ids), exact).median() > least
        assert len(llm.generate([ids], max_tokens=12, ignore_eos=True)[0].token_ids) == 12

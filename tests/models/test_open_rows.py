"""The families whose rows are causal or open, against their fixtures and transformers' own classes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from redraft import LLM
from redraft.decoding.canvas import Canvas
from redraft.decoding.grid import CAUSAL
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for
from redraft.runner.packing import open_rows, pack
from redraft.runner.self_conditioning import Conditioning
from support import GOLDEN, golden_llm, random_diffusion_gemma

BACK_ENDS = pytest.mark.parametrize("fused", [False, True])


@torch.inference_mode()
def open_logits(llm, context, window, previous_logits=None, adapter=False):
    """Of `window`'s rows, after causal `context`."""
    runner, ids, first = llm.engine.runner, [*context.tolist(), *window.tolist()], len(context)
    positions = np.arange(len(ids))
    visible = np.where(positions < first, positions + 1, len(ids))
    span = Span(0, len(ids), visible, positions[first:], grid=CAUSAL, open_from=first)
    step = pack([Canvas(ids, len(ids), CAUSAL, 0)], [span], [range(pages_for(len(ids)))])
    step = step._replace(open=open_rows([span]), adapted=open_rows([span]) if adapter else None)
    if previous_logits is not None:
        conditioning = Conditioning({0: slice(first, None)}, {0: slice(None)}, frozenset([0]))
        soft = runner.ops.soft_embed(runner.model.embedding, previous_logits.softmax(dim=-1))
        runner.soft_embeddings.keep(conditioning, soft)
        step = step._replace(conditioning=conditioning)
    llm.reset_prefix_cache()
    return runner.model.logits(runner.hidden(step))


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

"""Attention, shift and the keeping of KV belong to each read."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from redraft import LLM, Options
from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read
from redraft.decoding.grid import BlockGrid
from redraft.decoding.spans import Span, block_causal_span
from redraft.engine.pages import pages_for
from redraft.runner.packing import pack
from support import GOLDEN, random_prompts, run


@dataclass(frozen=True)
class SelfSpeculation(Decoder):
    """Drafts a block as open rows, and verifies it as causal ones."""

    name = "self_speculation"
    drafts: list = field(default_factory=list)  # (the text with the open window, its start, the prediction)

    def decode(self, canvas):
        while (start := canvas.final) < canvas.answer_end:
            window = range(start, min(start + 4, canvas.answer_end))
            positions = np.array(window)
            draft = yield Read(window, positions, attention="open", shift=False)
            self.drafts.append((canvas.tokens[: window.stop].tolist(), start, draft.confidence))
            canvas.commit(positions, draft.tokens, draft.confidence)
            verified = yield Read(window, positions, attention="causal", shift=True)
            kept = int(np.logical_and.accumulate(verified.tokens == draft.tokens)[:-1].sum()) + 1
            canvas.withdraw(positions)
            canvas.commit(positions[:kept], verified.tokens[:kept], verified.confidence[:kept])
            canvas.final += kept


def uncached_logits(llm, ids, open_from):
    """Causal up to `open_from`, and one block from there on."""
    length, positions = len(ids), np.arange(len(ids))
    span = Span(0, length, np.where(positions < open_from, positions + 1, length), positions)
    step = pack([Canvas(ids, length, BlockGrid(1, 0), 0)], [span], [range(pages_for(length))])
    logits = llm.engine.runner.logits(step)
    logits[:, llm.config.mask_id] = -torch.inf
    return logits


@pytest.mark.parametrize(("family", "fused"), [("sdar", True), ("sdar", False), ("llada", True)])
def test_causal_verifying_runs_beside_open_blocks_in_one_batch(family, fused, fed_spans):
    llm, prompts = LLM(GOLDEN / family, device="cpu", block_size=8, fused=fused), random_prompts(2)
    own = [(prompt, Options(12, "threshold", ignore_eos=True)) for prompt in prompts]
    expected = run(llm, own)  # which also leaves prefixes that were computed under another attention
    decoders = [SelfSpeculation(), SelfSpeculation()]
    first, second = (
        llm.request(ids, Options(12, each, ignore_eos=True))
        for ids, each in zip(prompts, decoders, strict=True)
    )
    llm.engine.add(first)
    llm.engine.step()  # so that one verifies while the other drafts
    fed_spans.clear()
    results = dict(llm.run([second, *(llm.request(*job) for job in own)]))
    assert [span.open_from for span in fed_spans[:2]] == [None, len(prompts[1])]
    assert [results[1], results[2]] == expected

    for prompt, decoder, request in zip(prompts, decoders, (first, second), strict=True):
        while not request.done:
            llm.engine.step()
        text = prompt + request.result().token_ids
        assert uncached_logits(llm, text, len(text))[len(prompt) - 1 : -1].argmax(-1).tolist() == text[-12:]
        for ids, start, confidence in decoder.drafts:
            surest = uncached_logits(llm, ids, start)[start:].softmax(-1).amax(-1)
            np.testing.assert_allclose(confidence, surest, atol=1e-3)


@pytest.mark.parametrize(("keep_kv", "start"), [(True, 7), (False, 4)])
def test_kv_that_is_not_kept_is_computed_again(keep_kv, start, fed_spans):
    class Twice(Decoder):
        name = "twice"

        def decode(self, canvas):
            for _ in range(2):
                yield Read(range(4, 8), np.array([7]), attention="causal", keep_kv=keep_kv)
            canvas.final = canvas.answer_end

    LLM(GOLDEN / "sdar", block_size=8).generate([[1, 2, 3, 4]], decoder=Twice(), max_tokens=4)
    assert [span.start for span in fed_spans] == [0, start]


def test_a_sliding_window_reaches_back_from_each_rows_block():
    canvas = Canvas([1, 2, 3], 8, BlockGrid(4, 0), 0)
    for attention, starts in [(None, [0, 0, 0, 0, 4, 4, 4, 4]), ("open", [0, 1, 2, 3, 3, 3, 3])]:
        read = Read(range(3, 7), np.arange(3, 7), attention=attention)
        assert block_causal_span(canvas, read, "dual", False).block_starts().tolist() == starts

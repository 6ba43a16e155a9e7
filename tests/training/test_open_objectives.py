"""What training feeds and supervises, in the families with seeds, causal context or routing by block."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from models.test_open_rows import assert_close, open_logits
from redraft import LLM
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.weights import StoredWeights
from redraft.training import loss
from redraft.training.batch import collate
from redraft.training.data import Example
from redraft.training.rollout import roll_out, self_condition
from support import GOLDEN, edited_copy, golden_llm, random_diffusion_gemma
from training.test_objectives import CPU, all_noised, noised, noiser, recipe, trainable

DENOISE = {"objective": "denoise"}
EVERY_TOKEN = {"nemotron": {"eos_tokens": 0}, "fast_dllm_v2": {"eos_tokens": 0}, "diffusion_gemma": DENOISE}


def loaded(folder):
    source = open_checkpoint(folder)
    return source, load_model(source.config, source.family.names, StoredWeights(folder), CPU, torch.float32)


@torch.no_grad()
def logits_in_training(model, *examples):
    batch = collate(examples, model.config, CPU)
    return loss.logits_of(model, batch.hidden(model))[batch.weights > 0]


def windows_of(example):
    length, size = len(example.clean), example.windows.size
    return [slice(start, min(start + size, length)) for start in range(example.start, length, size)]


@pytest.mark.parametrize("windows", [[1], [2]])
def test_nemotron_sees_an_open_window_after_causal_text(windows):
    (source, model), llm = trainable("nemotron"), golden_llm("nemotron")
    example = noised(source, windows=windows, eos_tokens=9)
    clean, noisy = torch.tensor(example.clean), torch.tensor(example.noisy)
    causal, expected = llm.logits(clean), []
    for window in windows_of(example):
        assert noisy[window.start] == clean[window.start] and example.masked[window].any()
        expected += [causal[[window.start - 1]], open_logits(llm, clean[: window.start], noisy[window])[1:]]
    supervised = torch.cat(expected)[example.weights[11:] > 0]
    assert_close(logits_in_training(model, example), torch.cat([supervised, causal[10:30]]))


@pytest.mark.parametrize("windows", [[1], [2]])
@pytest.mark.parametrize("prompt_length", [11, 16])
def test_fast_dllm_predicts_a_seed_from_the_finished_block(prompt_length, windows):
    (source, model), llm = trainable("fast_dllm_v2"), golden_llm("fast_dllm_v2")
    example = noised(source, prompt_length, 40, windows=windows, mask_ratio=[1, 1], eos_tokens=0)
    positions = np.flatnonzero(example.weights)
    for position, ours in zip(positions.tolist(), logits_in_training(model, example), strict=True):
        start = example.windows.start(position)
        assert example.masked[position] == (position != start)
        ids = np.concatenate([example.clean[:start], example.noisy[start : example.grid.end(position)]])
        assert_close(ours, llm.logits(ids)[position - 1])


@pytest.mark.parametrize("length", [12, 19, 45], ids=["one token", "one canvas", "past the sliding window"])
def test_diffusion_gemma_sees_each_canvas_as_its_first_two_steps_do(length):
    (source, model), llm = trainable("diffusion_gemma"), golden_llm("diffusion_gemma")
    example = noised(source, 11, length, **DENOISE)
    clean, noisy = torch.tensor(example.clean), torch.tensor(example.noisy)
    first, second = [], []
    for canvas in windows_of(example):
        first.append(open_logits(llm, clean[: canvas.start], noisy[canvas]))
        second.append(open_logits(llm, clean[: canvas.start], noisy[canvas], first[-1]))
    assert len(first) == math.ceil((length - 11) / 8)
    [conditioned], causal = self_condition(model, [example]), llm.logits(clean)[10 : length - 1]
    assert_close(
        logits_in_training(model, example, conditioned), torch.cat([*first, *second, causal, causal])
    )


@pytest.mark.parametrize("family", EVERY_TOKEN)
def test_no_noisy_position_sees_its_own_answer(family):
    """Only the rows after the changed block change. A seed is shown, so it is left as it is."""
    source, model = trainable(family)
    example = noised(source, 8, 32, **EVERY_TOKEN[family])
    changed = example._replace(clean=example.clean + np.isin(np.arange(32), range(17, 24)))
    before, after = (logits_in_training(model, each)[:24].view(3, -1) for each in (example, changed))
    assert [torch.allclose(*pair, atol=1e-4) for pair in zip(before, after, strict=True)] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("family", ["nemotron", "fast_dllm_v2"])
def test_a_rollout_leaves_the_seeds(family):
    source, model = trainable(family)
    example = noised(source, 8, 32, mask_ratio=[1, 1], eos_tokens=0)
    [rolled] = roll_out(model, [example], None)
    assert rolled.noisy[8::8].tolist() == [8, 16, 24] and source.config.mask_id not in rolled.noisy[8:]


def test_seeded_losses_against_values_worked_out_by_hand(monkeypatch):
    """The model gives token 20 a probability of 1/2, and 1/286 to each other. The reply is 16 to 21."""
    logits = torch.zeros(144).index_fill(0, torch.tensor(20), math.log(143))
    monkeypatch.setattr(loss, "logits_of", lambda model, hidden: logits.expand(len(hidden), -1))
    hit, miss = math.log(2), math.log(286)

    def measured(family, **settings):
        source, model = trainable(family)
        return loss.loss(model, all_noised(source, 16, 22, **settings), recipe(**settings)).item()

    causal = (hit + 5 * miss) / 6  # the end tokens that fill the block are not among these
    masked = {"objective": "masked", "mask_ratio": [0.5, 0.5]}  # which draws 17 to 20
    assert measured("fast_dllm_v2", **masked) == pytest.approx((hit + 3 * miss) / 4)
    assert measured("nemotron", **masked) == pytest.approx((hit + 3 * miss) / 4 + causal)
    assert measured("fast_dllm_v2") == pytest.approx((hit + 37 * miss) / 38)
    assert measured("nemotron", ar_loss_weight=0.25) == pytest.approx((hit + 37 * miss) / 38 + causal / 4)
    assert measured("nemotron", ar_loss_weight=0) == pytest.approx((hit + 37 * miss) / 38)


def test_diffusion_gemmas_loss_against_transformers(tmp_path):
    """The reply ends inside its third canvas."""
    theirs = random_diffusion_gemma(tmp_path)
    source, model = loaded(tmp_path)
    example = noised(source, 11, 25, seed=30, ar_loss_weight=0.5, **DENOISE)
    clean, noisy = torch.tensor(example.clean), torch.tensor(example.noisy)
    with torch.no_grad():
        canvases = []
        for canvas in windows_of(example):
            inputs = {"input_ids": clean[None, : canvas.start], "decoder_input_ids": noisy[None, canvas]}
            canvases.append(theirs(**inputs, self_conditioning_logits=theirs(**inputs).logits).logits[0])
        context = theirs.model.encoder(input_ids=clean[None, :24]).last_hidden_state[0, 10:]
        causal = 30 * (theirs.lm_head(context) / 30).tanh()
    expected = F.cross_entropy(torch.cat(canvases), clean[11:]) + 0.5 * F.cross_entropy(causal, clean[11:25])
    ours = loss.loss(model, self_condition(model, [example]), recipe(**DENOISE))
    assert ours.item() == pytest.approx(expected.item(), abs=1e-4)


def test_each_canvas_has_its_own_share_of_random_tokens():
    source = open_checkpoint(GOLDEN / "diffusion_gemma", block_size=256)
    tokens = np.full(5 + 40 * 256 - 100, 50, np.int32)
    [example] = noiser(source, **DENOISE).noise(Example(tokens, 5), (), 0)
    rates = (example.noisy != example.clean)[5:].reshape(40, 256).mean(axis=1)
    assert rates.min() < 0.1 and rates.max() > 0.9 and 0.4 < rates.mean() < 0.6
    assert set(example.noisy.tolist()) == set(range(416)) and (example.noisy[:5] == 50).all()
    assert (example.weights[5:] == 1 / (40 * 256)).all() and not example.weights[:5].any()
    assert (example.clean[-100:] == source.tokenizer.id_of("<eos>")).all()


def test_a_piece_of_a_longer_text_shows_a_canvas_no_end_token():
    source, piece = trainable("diffusion_gemma")[0], Example(np.arange(30, 35, dtype=np.int32), 1, False)
    [example] = noiser(source, mask_ratio=[0.001, 0.001], **DENOISE).noise(piece, (), 4)
    assert example.masked.tolist() == [False] * 5 + [True] * 4
    assert (
        np.flatnonzero(example.weights).tolist()
        == np.flatnonzero(example.causal_weights).tolist()
        == [1, 2, 3, 4]
    )


def test_logits_are_never_held_whole(monkeypatch):
    source, model = trainable("diffusion_gemma")
    examples, rows, saved = [noised(source, 11, 90, **DENOISE)], [], []
    whole = loss.loss(model, self_condition(model, examples), recipe(**DENOISE))
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 416 * 10)
    monkeypatch.setattr(
        loss, "soft_cap", lambda x, cap, real=loss.soft_cap: rows.append(len(x)) or real(x, cap)
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        in_parts = loss.loss(model, self_condition(model, examples), recipe(**DENOISE))
    torch.testing.assert_close(in_parts, whole)
    assert (
        max(rows) == 10 and sum(shape[0] for shape in saved if shape[1:] == (416,) and shape[0] != 48) <= 40
    )


@pytest.mark.parametrize("settings", [{}, {"windows": [2]}, {"objective": "dparallel"}])
def test_llada22_routes_in_training_as_in_decoding(settings, tmp_path):
    """Whatever else is in the batch, and wherever one copy ends and the next begins."""
    folder = edited_copy("llada2_moe", tmp_path / "model", {"expert_capacity": 6, "block_size": 8})
    (source, model), llm = loaded(folder), LLM(folder, device="cpu")
    examples = [noised(source, *bounds, eos_tokens=0, **settings) for bounds in ((3, 7), (11, 15), (11, 31))]
    expected = []
    for example in examples:
        for position in np.flatnonzero(example.weights).tolist():
            start = example.windows.start(position)
            ids = np.concatenate([example.clean[:start], example.noisy[start : example.grid.end(position)]])
            expected.append(llm.logits(ids)[position])
    assert_close(logits_in_training(model, *examples), torch.stack(expected))
    model.config = replace(model.config, moe=replace(model.config.moe, routing_block=None))
    assert not torch.allclose(logits_in_training(model, *examples), torch.stack(expected), atol=0.01)

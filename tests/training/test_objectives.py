import math

import numpy as np
import pytest
import torch

from redraft.models.checkpoint import open_checkpoint
from redraft.models.loader import load_model
from redraft.models.weights import StoredWeights
from redraft.training import objectives
from redraft.training.batch import collate
from redraft.training.data import Example
from redraft.training.recipe import load_recipe
from support import GOLDEN, golden_llm

CPU = torch.device("cpu")
LAYOUTS = [("llada", None), ("dream", None), ("llada2_moe", None), ("dream", "block_causal")]


def trainable(family, attention=None):
    source = open_checkpoint(GOLDEN / family, block_size=8, attention=attention)
    return source, load_model(
        source.config, source.family.names, StoredWeights(source.folder), CPU, torch.float32
    )


def noised(source, prompt_length=11, length=31, seed=0, **settings):
    recipe = load_recipe(model="", data="", output="", **settings)
    example = Example(np.arange(length, dtype=np.int32) + seed, prompt_length)
    grid = source.config.block_grid(prompt_length)
    return objectives.noise(example, recipe, grid, length, source, np.random.default_rng(seed))


@pytest.mark.parametrize(("family", "attention"), LAYOUTS)
def test_training_sees_exactly_what_decoding_would(family, attention):
    """Each block's logits come from the clean blocks before it and its own noise, so nothing leaks."""
    source, model = trainable(family, attention)
    example, llm = noised(source), golden_llm(family, attention=attention)
    positions = np.flatnonzero(example.weights)
    logits = model.head(collate([example], source.config, CPU).hidden(model))
    for position, ours in zip(positions.tolist(), logits, strict=False):
        ids = example.noisy.copy()
        if source.config.attention == "block_causal":
            start = example.grid.start(position)
            ids = np.concatenate([example.clean[:start], example.noisy[start : example.grid.end(position)]])
        torch.testing.assert_close(ours, llm.logits(ids)[position - source.config.shift], atol=1e-3, rtol=0)


def test_what_each_objective_supervises():
    source, _ = trainable("sdar")
    masked, oput = noised(source, objective="masked"), noised(source, objective="oput")
    assert len(masked.clean) == 32 and ((masked.weights > 0) == masked.masked).all()
    assert np.flatnonzero(oput.weights).tolist() == list(range(11, 31 + 32))
    for example in (masked, oput):
        assert not example.masked[:11].any() and example.weights.sum() == pytest.approx(1)
        assert (example.clean[31:] == 132).all() and (example.noisy[example.masked] == 135).all()


def test_a_model_that_knows_nothing_loses_the_log_of_its_vocabulary():
    source, model = trainable("sdar")
    model.head.weight.data.zero_()
    batch = collate([noised(source), noised(source, 3, 20, objective="masked")], source.config, CPU)
    assert objectives.loss(model, batch).item() == pytest.approx(2 * math.log(144))


@pytest.mark.parametrize(("family", "attention"), LAYOUTS)
def test_neither_padding_nor_chunking_changes_the_loss_or_gradient(family, attention, monkeypatch):
    source, model = trainable(family, attention)
    examples = [noised(source, 3, 12, seed=1), noised(source, 20, 70, seed=2)]

    def loss_and_gradient(*batches):
        loss = sum(objectives.loss(model, collate(batch, source.config, CPU)) for batch in batches)
        return loss, torch.autograd.grad(loss, model.embedding.weight)

    together = loss_and_gradient(examples)
    monkeypatch.setattr(objectives, "LOGITS_AT_ONCE", 144 * 7)
    torch.testing.assert_close(loss_and_gradient(examples[:1], examples[1:]), together, atol=1e-3, rtol=1e-3)


def test_a_rollout_replaces_every_mask_by_the_models_argmax_and_nothing_else():
    source, model = trainable("llada")
    example = noised(source)
    [rolled] = objectives.roll_out(model, [example], None)
    logits = golden_llm("llada").logits(example.noisy)
    logits[:, source.config.mask_id] = -torch.inf
    assert (rolled.noisy == np.where(example.masked, logits.argmax(dim=-1), example.clean)).all()
    first, again, other = (
        objectives.roll_out(model, [example], [seed])[0].noisy.tolist() for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_rehearsal_unmasks_the_confident_positions_and_one_more_in_each_block():
    source, model = trainable("llada")
    example = noised(source, objective="masked", mask_ratio=[1, 1])
    logits = golden_llm("llada").logits(example.noisy)
    logits[:, source.config.mask_id] = -torch.inf
    confidence = logits.softmax(dim=-1).amax(dim=-1).numpy()
    expected = example.masked & (confidence < 0.9)
    for start in range(11, len(expected), 8):
        expected[start + np.argmax((confidence * expected)[start : start + 8])] = False

    [rehearsed] = objectives.rehearse(model, [example], 0.9)
    assert (
        expected.any()
        and (rehearsed.masked == expected).all()
        and ((rehearsed.weights > 0) == expected).all()
    )
    assert (rehearsed.noisy == np.where(expected, source.config.mask_id, example.clean)).all()


def test_suffix_masks_run_to_the_blocks_end_unless_they_have_gaps():
    source, _ = trainable("sdar")

    def unbroken(**settings):
        blocks = (
            noised(source, 8, 120, objective="masked", suffix_share=1, **settings).masked[8:].reshape(-1, 8)
        )
        return (np.sort(blocks, axis=1) == blocks).all()

    assert unbroken() and not unbroken(suffix_gaps=1)

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask

from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.weights import StoredWeights
from redraft.training import loss, rollout
from redraft.training.attention import block_mask
from redraft.training.batch import collate
from redraft.training.data import Example
from redraft.training.objectives import Noiser
from redraft.training.recipe import load_recipe
from support import GOLDEN, golden_llm

CPU = torch.device("cpu")
LAYOUTS = [("llada", None), ("dream", None), ("llada2_moe", None), ("dream", "block_causal")]


def trainable(family, attention=None):
    source = open_checkpoint(GOLDEN / family, block_size=8, attention=attention)
    return source, load_model(
        source.config, source.family.names, StoredWeights(source.folder), CPU, torch.float32
    )


def recipe(**settings):
    return load_recipe(model="", data="", output="", **settings)


def noiser(source, seed=0, **settings):
    return Noiser(recipe(**settings), source, np.random.default_rng(seed))


def all_noised(source, prompt_length=11, length=31, seed=0, **settings):
    example = Example(np.arange(length, dtype=np.int32) + seed, prompt_length)
    return noiser(source, seed, **settings).noise(example, (), length - prompt_length)


def noised(*args, **settings):
    return all_noised(*args, **settings)[0]


@pytest.mark.parametrize("settings", [{}, {"windows": [3]}, {"objective": "dparallel"}])
@pytest.mark.parametrize(("family", "attention"), LAYOUTS)
def test_training_sees_exactly_what_decoding_would(family, attention, settings):
    """A block's logits come from the clean blocks before its window and the noise within: nothing leaks."""
    source, model = trainable(family, attention)
    example, llm = noised(source, **settings), golden_llm(family, attention=attention)
    positions = np.flatnonzero(example.weights)
    logits = model.head(collate([example], source.config, CPU).hidden(model))
    for position, ours in zip(positions.tolist(), logits, strict=False):
        ids = example.noisy.copy()
        if source.config.attention == "block_causal":
            start = example.windows.start(position)
            ids = np.concatenate([example.clean[:start], example.noisy[start : example.grid.end(position)]])
        torch.testing.assert_close(ours, llm.logits(ids)[position - source.config.shift], atol=1e-3, rtol=0)


def test_in_blocks_of_one_a_shifted_model_is_trained_on_the_next_token():
    source, model = trainable("dream", "block_causal")
    [example] = noiser(source, objective="masked").noise(Example(np.arange(17, dtype=np.int32), 5), (1,), 12)
    batch = collate([example], source.config, CPU)
    expected = golden_llm("dream", attention="block_causal", block_size=1).logits(example.clean)[4:16]
    assert len(batch.tokens) == 16 and batch.targets[:12].tolist() == list(range(5, 17))
    torch.testing.assert_close(model.head(batch.hidden(model))[:12], expected, atol=1e-3, rtol=0)


def test_what_each_objective_supervises():
    source, _ = trainable("sdar")
    masked, oput = noised(source, objective="masked"), noised(source, objective="oput")
    assert len(masked.clean) == 32 and ((masked.weights > 0) == masked.masked).all()
    assert np.flatnonzero(oput.weights).tolist() == list(range(11, 31 + 32))
    for example in (masked, oput):
        assert not example.masked[:11].any() and example.weights.sum() == pytest.approx(1)
        assert (example.clean[31:] == 132).all() and (example.noisy[example.masked] == 135).all()


def test_the_two_copy_mask_shows_no_noisy_position_its_own_answer():
    source, model = trainable("sdar")
    example = noised(source, 8, 32, eos_tokens=0)
    before = collate([example], source.config, CPU).hidden(model)[:24].view(3, 8, -1)
    clean = example.clean.copy()
    clean[16:24] += 1
    after = collate([example._replace(clean=clean)], source.config, CPU).hidden(model)[:24].view(3, 8, -1)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, True, False]


def test_the_sparse_mask_skips_most_tiles_and_equals_the_dense_one():
    source, _ = trainable("sdar")
    examples = [noised(source, 100, length, windows=[1, 4]) for length in (1000, 700)]
    key_ranges = collate(examples, source.config, CPU).key_ranges
    key_ranges = F.pad(key_ranges, (0, -key_ranges.shape[-1] % 128), mode="replicate")
    length = key_ranges.shape[-1]
    below, first, stop = key_ranges[:, :, None, :, None]
    visible = (torch.arange(length) < below) | (
        (first <= torch.arange(length)) & (torch.arange(length) < stop)
    )
    mask = block_mask(key_ranges, visible)
    assert mask.sparsity() > 60
    tiles = mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)
    assert torch.equal(tiles & create_mask(mask.mask_mod, 2, 1, length, length, "cpu"), visible)


@pytest.fixture
def knows_only_odds(monkeypatch):
    """A model that gives token 20 a probability of 1/2, and 1/286 to each of the other 143."""
    source, model = trainable("sdar")
    logits = torch.zeros(144).index_fill(0, torch.tensor(20), math.log(143))
    monkeypatch.setattr(loss, "logits_of", lambda model, hidden: logits.expand(len(hidden), -1))
    return source, model


def test_each_loss_against_a_value_worked_out_by_hand(knows_only_odds):
    """The reply is tokens 16 to 23, which is one block."""
    source, model = knows_only_odds
    hit, miss = math.log(2), math.log(286)

    def measured(objective, **settings):
        examples = all_noised(source, 16, 24, seed=0, objective=objective, **settings)
        return loss.loss(model, examples, recipe(objective=objective)).item(), np.flatnonzero(
            examples[0].masked
        )

    value, masks = measured("masked", mask_ratio=[0.5, 0.5])
    assert masks.tolist() == [17, 18, 19, 20]
    assert value == pytest.approx((hit + 3 * miss) / 4)
    assert measured("mdlm", mask_ratio=[0.5, 0.5])[0] == pytest.approx((hit + 3 * miss) / (0.5 * 8))
    for objective in ("oput", "uniform"):
        assert measured(objective)[0] == pytest.approx((hit + (7 + 32) * miss) / 40)

    # At T = 0.5 the odds of 143 to 1 are squared, so token 20 has 143/144. It alone is predicted rightly.
    entropy = -143 / 144 * math.log(143 / 144) + 1 / 144 * math.log(143 * 144)
    value, masks = measured("dparallel")
    with_hit = len(masks) if 20 in masks else 8 - len(masks)
    assert value == pytest.approx((hit + (with_hit - 1) * miss) / with_hit + miss + 2 * entropy)


def test_focus_weighs_a_position_by_the_chance_of_reaching_it_in_its_window(knows_only_odds):
    """The reply is tokens 16 to 39 in windows of 16, so only the fifth is easy."""
    source, model = knows_only_odds
    settings = {"focus": 0.3, "windows": [2], "eos_tokens": 0}
    expected = 0
    for odds in ([286] * 4 + [2] + [286] * 11, [286] * 16):
        expected += sum(math.log(own) * math.prod(odds[:at]) ** -0.3 for at, own in enumerate(odds)) / 32
    examples = 2 * all_noised(source, 16, 40, **settings)
    assert loss.loss(model, examples, recipe(**settings)).item() == pytest.approx(2 * expected)


def test_dparallel_masks_one_block_twice_over_and_all_that_follows():
    source, _ = trainable("llada")
    first, second = all_noised(source, 11, 51, seed=1, objective="dparallel")
    block = slice(first.start, first.start + 8)
    assert block.start > 11 and block.stop < 51 and (first.masked[block] != second.masked[block]).all()
    for example in (first, second):
        assert not example.masked[: block.start].any() and example.masked[block.stop :].all()
        assert (
            np.flatnonzero(example.weights).tolist()
            == (np.flatnonzero(example.masked[block]) + block.start).tolist()
        )


def test_uniform_noise_leaves_no_mask_and_touches_nothing_else():
    source, _ = trainable("sdar")
    example = noised(source, 8, 2000)
    scrambled = noiser(source).scramble(example).noisy
    assert set(scrambled[example.masked].tolist()) == set(range(144)) - {135}
    assert (scrambled == example.clean)[~example.masked].all()


def test_a_bidirectional_reply_is_padded_to_the_batchs_longest():
    source, _ = trainable("llada")
    [example] = noiser(source, objective="masked").noise(Example(np.arange(12, dtype=np.int32), 10), (), 20)
    assert len(example.clean) == 10 + 24


def test_a_reply_of_two_and_a_half_blocks_gets_gradient_in_every_block():
    source, model = trainable("llada2_moe")
    example, inputs = noised(source, 8, 28, objective="masked"), []
    model.embedding.register_forward_hook(lambda module, args, output: inputs.append(output))
    [gradient] = torch.autograd.grad(loss.loss(model, [example], recipe()), inputs)
    noisy_blocks = gradient[24:48].view(3, -1)
    assert noisy_blocks.abs().sum(dim=1).min() > 0


@pytest.mark.parametrize(("family", "attention"), LAYOUTS)
def test_neither_padding_nor_chunking_changes_the_loss_or_gradient(family, attention, monkeypatch):
    source, model = trainable(family, attention)
    examples = [noised(source, 3, 12, seed=1), noised(source, 20, 70, seed=2)]

    def loss_and_gradient(*batches):
        total = sum(loss.loss(model, batch, recipe()) for batch in batches)
        return total, torch.autograd.grad(total, model.embedding.weight)

    together = loss_and_gradient(examples)
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 144 * 7)
    torch.testing.assert_close(loss_and_gradient(examples[:1], examples[1:]), together, atol=1e-3, rtol=1e-3)


def test_a_rollout_replaces_every_mask_by_the_models_argmax_and_nothing_else():
    source, model = trainable("llada")
    example = noised(source)
    [rolled] = rollout.roll_out(model, [example], None)
    logits = golden_llm("llada").logits(example.noisy)
    logits[:, source.config.mask_id] = -torch.inf
    assert (rolled.noisy == np.where(example.masked, logits.argmax(dim=-1), example.clean)).all()
    first, again, other = (rollout.roll_out(model, [example], [seed])[0].noisy.tolist() for seed in (1, 1, 2))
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

    [rehearsed] = rollout.rehearse(model, [example], 0.9)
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


@pytest.mark.parametrize("objective", ["masked", "mdlm", "oput", "dparallel"])
@pytest.mark.parametrize("family", ["dream", "llada2_moe"])
def test_a_piece_of_a_longer_text_teaches_no_end_token(family, objective):
    source, piece = trainable(family)[0], Example(np.arange(5, dtype=np.int32), 1, finished=False)
    examples = noiser(source, objective=objective, mask_ratio=[1, 1]).noise(piece, (), 4)
    assert np.flatnonzero(sum(example.weights for example in examples)).tolist() == [1, 2, 3, 4]

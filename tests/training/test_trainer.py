import gc
import json
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from redraft import LLM, SPD, RedraftError
from redraft.checkpoint.shapes import LLADA2_MINI
from redraft.training.memory import Budget, Plan
from redraft.training.trainer import Trainer
from redraft.training.validation import accuracy
from support import FAMILIES, GOLDEN, write_rows


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("given", [{}, {"lora_rank": 4, "precision": "bfloat16"}], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_and_keeps_its_published_layout(family, given, recipe, tmp_path):
    trainer = Trainer(recipe(family, validation_data=str(tmp_path / "data.jsonl"), **given))
    before = trainer.validation_loss()
    *_, last = trainer.run()
    assert last.validation["loss"] < before and last.validation.keys() == {
        "loss",
        "accuracy",
        "tokens_per_forward",
    }

    source, written = (
        load_file(folder / "model.safetensors") for folder in (GOLDEN / family, tmp_path / "out")
    )
    assert {name: (t.shape, t.dtype) for name, t in written.items()} == {
        n: (t.shape, t.dtype) for n, t in source.items()
    }
    llm = LLM(tmp_path / "out")
    assert llm.decoder == SPD(0.5)
    assert str(tmp_path) not in json.dumps(llm.checkpoint.record)
    assert llm.generate(["hi"], max_tokens=4)[0].forwards


@pytest.mark.parametrize(
    "given",
    [
        {"rollout": "sample"},
        {"objective": "masked", "optimizer": "muon"},
        {"objective": "dparallel", "lora_rank": 2},
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(given, recipe, tmp_path):
    settings = given | {"save_every": 2, "curriculum": [{"until": 3, "block_sizes": [1, 2]}]}
    list(Trainer(recipe(output="whole", **settings)).run())
    list(islice(Trainer(recipe(output="resumed", **settings)).run(), 3))
    assert [progress.step for progress in Trainer(recipe(output="resumed", **settings)).run()] == [3, 4, 5, 6]
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("objective", "decoder"),
    [("masked", "threshold"), ("mdlm", "threshold"), ("uniform", "spd"), ("dparallel", "entropy")],
)
def test_the_objective_decides_the_default_decoder(objective, decoder, recipe, tmp_path):
    list(Trainer(recipe(objective=objective, steps=1)).run())
    assert LLM(tmp_path / "out").decoder.name == decoder


def test_training_over_windows_makes_redraft_the_default(recipe, tmp_path):
    list(Trainer(recipe(windows=[1, 2], focus=0.3, steps=1)).run())
    assert LLM(tmp_path / "out").decoder.name == "redraft"


@pytest.mark.parametrize("family", ["llada", "llada2_moe"])
@pytest.mark.parametrize("objective", ["masked", "oput", "dparallel"])
def test_neither_accumulation_nor_recomputation_changes_the_gradient(family, objective, recipe, monkeypatch):
    def gradient(**given):
        trainer = Trainer(recipe(family, objective=objective, batch_size=4, lora_rank=0, clip=0, **given))
        monkeypatch.setattr(trainer.optimizer, "step", lambda step: None)
        loss, _ = trainer.train_step()
        return loss, {name: each.grad for name, each in trainer.trainable.trained().items()}

    split = gradient(micro_batch_size=2, gradient_checkpointing=True)
    torch.testing.assert_close(split, gradient(), atol=2e-3, rtol=1e-3)


def test_merged_adapters_give_the_trained_models_logits(recipe, tmp_path):
    trainer = Trainer(recipe("llada2_moe", lora_rank=4))
    list(trainer.run())
    example = next(trainer.micro_batcher.micro_batches(trainer.examples, np.array([0]), 0, ()))
    merged = Trainer(recipe(output="next", model=str(tmp_path / "out")))
    with torch.no_grad():
        torch.testing.assert_close(merged._loss(example), trainer._loss(example))
    before, after = weights(GOLDEN / "llada2_moe"), weights(tmp_path / "out")
    changed = {name.split(".")[-3] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"attention", "mlp", "shared_experts"}


def test_a_rate_of_two_millionths_moves_weights_that_are_stored_in_16_bits(recipe):
    trainer = Trainer(recipe(model="tiny-base", learning_rate=2e-6, precision="bfloat16", warmup=0))
    weight = trainer.trainable.model.layers[0].mlp.down.weight
    before = weight.detach().clone()
    trainer.train_step()
    assert (weight != before).float().mean() > 0.99


def test_a_run_is_cut_up_to_fit_or_else_refused_with_what_would_fit(recipe):
    def budget(processes=1, **given):
        return Budget(LLADA2_MINI, recipe(batch_size=8, **given), 4096, 2, 2, 2**28, False, processes, 80e9)

    with pytest.raises(RedraftError, match=r"needs about \d+.* lora_rank=32, or with 8 devices"):
        budget().plan()
    assert budget(processes=8).plan() == Plan(1, True)
    assert budget(lora_rank=32).plan().micro_batch_size < 8
    with pytest.raises(RedraftError, match="left unset"):
        budget(lora_rank=32, micro_batch_size=8, gradient_checkpointing=False).plan()


def test_a_run_that_cannot_fit_writes_nothing(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("redraft.training.trainer.usable_memory", lambda device: 10_000)
    with pytest.raises(RedraftError, match="use a smaller model"):
        Trainer(recipe())
    assert not (tmp_path / "out").exists()


def test_a_state_from_before_a_setting_existed_resumes(recipe, tmp_path):
    list(Trainer(recipe(steps=1)).run())
    state = torch.load(tmp_path / "out" / "training-state.pt")
    del state["identity"]["lora_rank"]
    torch.save(state, tmp_path / "out" / "training-state.pt")
    assert [progress.step for progress in Trainer(recipe(steps=2)).run()] == [2]
    with pytest.raises(RedraftError, match="other lora_rank"):
        Trainer(recipe(lora_rank=2))


def test_an_output_that_holds_something_else_is_never_replaced(recipe, tmp_path):
    list(Trainer(recipe(steps=1)).run())
    with pytest.raises(RedraftError, match="other seed"):
        Trainer(recipe(seed=1))
    with pytest.raises(RedraftError, match="already holds"):
        Trainer(recipe(output="."))


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_state(recipe, tmp_path):
    trainer = Trainer(recipe(save_every=1))
    run = trainer.run()
    next(run)
    trainer.trainable.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RedraftError, match="not finite at step 2"):
        next(run)
    assert LLM(tmp_path / "out").logits([1, 2]).isfinite().all()


def test_validation_grades_as_eval_does():
    assert accuracy(["It is Paris.", "Nice"], ["Paris", "Rome"]) == {"accuracy": 0.5}
    assert accuracy(["after 30"], ["Refunds are paid within 30 days of the return"]) == {"accuracy": 0}
    assert accuracy(["30"], ["a long essay " * 50 + "of 30 parts"]) == {}


def test_validation_gives_back_the_model_that_it_loads(recipe, tmp_path, monkeypatch):
    served = []

    def watched(*arguments, **settings):
        llm = LLM(*arguments, **settings)
        served.extend(weakref.ref(each) for each in (llm.engine.runner, llm.engine.runner.model))
        return llm

    monkeypatch.setattr("redraft.training.validation.LLM", watched)
    trainer = Trainer(recipe(steps=1, validation_data=str(tmp_path / "data.jsonl"), validation_count=1))
    gc.disable()
    try:
        list(trainer.run())
        assert served and not any(reference() for reference in served)
    finally:
        gc.enable()


@pytest.mark.parametrize("objective", ["masked", "oput", "dparallel"])
@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
def test_plain_text_is_learnt_in_pieces(family, objective, recipe, tmp_path):
    write_rows(tmp_path / "data.jsonl", [{"text": "the cat sat on the mat and then it slept"}, {"text": "x"}])
    given = {"objective": objective, "max_length": 16, "lora_rank": 0, "steps": 9}
    trainer = Trainer(recipe(family, validation_data=str(tmp_path / "data.jsonl"), **given))
    assert min(example.prompt_length for example in trainer.examples) == (family == "dream")
    before = trainer.validation_loss()
    *_, last = trainer.run()
    assert last.validation.keys() == {"loss"} and last.validation["loss"] < before
    assert "next-token loss" in trainer.closing_report()[1]


def test_long_examples_are_counted_not_cut(recipe, caplog):
    assert len(Trainer(recipe(max_length=40)).examples) == 5
    assert "left out 1 examples" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"objective": "sft"}, "objective must be"),
        ({"mask_ratio": [0.9, 0.1]}, "mask_ratio"),
        ({"curriculum": [{"until": 5}]}, "'block_sizes' is required"),
        ({"decoder": "sdp"}, "unknown decoder"),
    ],
)
def test_bad_recipes(given, message, recipe):
    with pytest.raises(RedraftError, match=message):
        Trainer(recipe(**given))

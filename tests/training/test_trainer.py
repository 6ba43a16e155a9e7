import json
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file

from redraft import LLM, SPD, RedraftError
from redraft.training.recipe import load_recipe
from redraft.training.trainer import Trainer
from support import FAMILIES, GOLDEN


@pytest.fixture
def recipe(tmp_path):
    rows = [{"prompt": f"say {word}", "response": word * 2} for word in ("a", "hello", "this is long", "b c")]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def make(family="sdar", output="out", **settings):
        paths = {"model": GOLDEN / family, "data": tmp_path / "data.jsonl", "output": tmp_path / output}
        defaults = {
            "steps": 6,
            "batch_size": 2,
            "learning_rate": 3e-3,
            "precision": "float32",
            "device": "cpu",
        }
        return load_recipe(**{key: str(path) for key, path in paths.items()} | defaults | settings)

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_and_keeps_its_published_layout(family, recipe, tmp_path):
    trainer = Trainer(recipe(family, validation_data=str(tmp_path / "data.jsonl")))
    before = trainer.validate()
    *_, last = trainer.run()
    assert last.validation_loss < before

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


@pytest.mark.parametrize("settings", [{"rollout": "sample"}, {"objective": "masked", "optimizer": "muon"}])
def test_a_resumed_run_equals_an_uninterrupted_one(settings, recipe, tmp_path):
    settings = settings | {"save_every": 2, "curriculum": [{"until": 3, "block_sizes": [1, 2]}]}
    list(Trainer(recipe(output="whole", **settings)).run())
    list(islice(Trainer(recipe(output="resumed", **settings)).run(), 3))
    assert [progress.step for progress in Trainer(recipe(output="resumed", **settings)).run()] == [3, 4, 5, 6]
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_masked_training_does_not_make_spd_the_default(recipe, tmp_path):
    list(Trainer(recipe(objective="masked", steps=1)).run())
    assert LLM(tmp_path / "out").decoder.name == "threshold"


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
    trainer.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RedraftError, match="not finite at step 2"):
        next(run)
    assert LLM(tmp_path / "out").logits([1, 2]).isfinite().all()


def test_long_examples_are_counted_not_cut(recipe, caplog):
    assert len(Trainer(recipe(max_length=40)).examples) == 3
    assert "left out 1 examples" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"objective": "sft"}, "objective must be"),
        ({"mask_ratio": [0.9, 0.1]}, "mask_ratio"),
        ({"curriculum": [{"until": 5}]}, "'block_sizes' is required"),
        ({"decoder": "sdp"}, "unknown decoder"),
    ],
)
def test_bad_recipes(settings, message, recipe):
    with pytest.raises(RedraftError, match=message):
        Trainer(recipe(**settings))

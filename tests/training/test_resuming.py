"""A run never mixes with another, and a signal loses none of it."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from redraft import RedraftError
from redraft.cli.progress import progress_bar
from redraft.training.launch import launch
from redraft.training.recipe import load_recipe
from redraft.training.trainer import Trainer
from support import GOLDEN, edited_copy

STORED = Path(__file__).parent / "stored-0.1.0"  # as that version left a LoRA run, after step 2 of 5


def nudge(weights):
    weights["model.layers.1.mlp.down_proj.weight"] *= 1.01


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def during_step(step, action):
    """A trainer that does `action` while it runs that step."""

    class Meddled(Trainer):
        def accumulate_gradients(self):
            if self.step + 1 == step:
                action()
            return super().accumulate_gradients()

    return Meddled


def test_the_model_counts_by_its_content_and_not_by_its_path(recipe, tmp_path):
    base = edited_copy("sdar", tmp_path / "base")
    list(Trainer(recipe(model=str(base), lora_rank=4, steps=1)).run())
    assert Trainer(recipe(model=str(base.rename(tmp_path / "moved")), lora_rank=4)).step == 1

    finished = files(tmp_path / "out")
    edited_copy("sdar", base, tensors=nudge)
    with pytest.raises(RedraftError, match="other weights"):
        launch(Trainer, recipe(model=str(base), lora_rank=4, steps=1), progress_bar())
    assert files(tmp_path / "out") == finished


def test_a_second_run_on_one_output_is_refused_before_the_first_has_saved(recipe, tmp_path):
    def start_another():
        with pytest.raises(RedraftError, match="another run is writing"):
            launch(Trainer, recipe(seed=1, steps=1), progress_bar())

    assert launch(during_step(1, start_another), recipe(steps=1), progress_bar()) == 0
    assert json.loads((tmp_path / "out" / "redraft.json").read_text())["training"][-1]["seed"] == 0


def test_a_refused_run_leaves_no_folder(recipe, tmp_path):
    with pytest.raises(RedraftError, match="no model"):
        launch(Trainer, recipe(model="absent"), progress_bar())
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_says_so_and_changes_no_weight(number, recipe, tmp_path, capsys):
    handler = signal.getsignal(number)
    stopping = during_step(2, lambda: signal.raise_signal(number))
    assert launch(stopping, recipe(steps=3), progress_bar()) == 128 + number
    assert "Stopped at step 2 of 3 and saved" in capsys.readouterr().err
    assert signal.getsignal(number) == handler

    assert [progress.step for progress in Trainer(recipe(steps=3)).run()] == [3]
    list(Trainer(recipe(output="whole", steps=3)).run())
    resumed, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_a_second_ctrl_c_does_not_wait(recipe):
    impatient = during_step(1, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        launch(impatient, recipe(), progress_bar())


def test_a_log_shows_progress_before_the_first_save(recipe, capsys):
    shown = []
    launch(during_step(6, lambda: shown.append(capsys.readouterr().err)), recipe(), progress_bar())
    assert "step 5 of 6: loss" in shown[0]


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "run"))
    return load_recipe(Path("recipe.toml"))


def test_a_state_of_version_1_goes_on_as_it_would_have(stored_run):
    shutil.copytree(GOLDEN / "sdar", "base")
    expected = json.loads(Path("later-losses.json").read_text())
    run = Trainer(stored_run).run()
    assert [next(run).loss for _ in "34"] == pytest.approx([expected["3"], expected["4"]], rel=1e-4)
    assert torch.load("out/training-state.pt")["format_version"] == 2
    assert [progress.loss for progress in Trainer(stored_run).run()] == pytest.approx(
        [expected["5"]], rel=1e-4
    )


def test_adapters_of_version_1_are_not_merged_into_another_base(stored_run):
    edited_copy("sdar", Path("base"), tensors=nudge)
    with pytest.raises(RedraftError, match="other weights"):
        Trainer(stored_run)

"""What Redraft 0.1.0 documented and wrote. stored-0.1.0/make.py wrote the samples, under that release.

Its unfinished jobs are in batch/, its evaluations in evaluation/stored/, and its LoRA run in training/.
"""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from typer.main import get_command

import redraft as package
from redraft import LLM, Options, Result
from redraft.cli import app
from redraft.decoding import parse_decoder
from redraft.training.recipe import Recipe, load_recipe
from redraft.training.trainer import Trainer
from support import GOLDEN

STORED = Path(__file__).parent / "stored-0.1.0"


def stored(name):
    return json.loads((STORED / name).read_text())


NAMES, RUNS, FINE_TUNE = stored("names.json"), stored("losses.json"), stored("fine-tune.json")


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path, dirs_exist_ok=True))


@pytest.mark.parametrize("family", RUNS)
def test_ten_steps_of_training_give_the_same_losses(family, samples):
    recipe = load_recipe(model=str(GOLDEN / family), output="out", **RUNS[family]["settings"])
    assert [step.loss for step in Trainer(recipe).run()] == pytest.approx(RUNS[family]["losses"], rel=1e-4)


@pytest.mark.parametrize("name", ["converted", "fine-tuned"])
def test_its_checkpoints_give_the_same_tokens(name):
    [result] = LLM(STORED / name, device="cpu").generate("say a", max_tokens=12, ignore_eos=True)
    assert result.token_ids == FINE_TUNE["tokens"][name]


def test_a_full_fine_tune_goes_on_as_it_would_have(samples):
    steps = list(Trainer(load_recipe(output="fine-tuned", **FINE_TUNE["settings"])).run())
    assert [step.step for step in steps] == [3, 4, 5]
    assert [step.loss for step in steps] == pytest.approx(FINE_TUNE["later_losses"], rel=1e-4)


def test_its_distilled_rows_are_learnt_whole(samples):
    trainer = Trainer(load_recipe(model="tiny-base", data="distilled.jsonl", output="out", device="cpu"))
    [example] = trainer.examples
    reply = trainer.source.tokenizer.decode(example.tokens[example.prompt_length :].tolist())
    assert reply == stored("distilled.jsonl")["messages"][-1]["content"]


def test_a_trace_still_holds_all_that_one_of_its_own_does(redraft):
    question, earlier = stored("prompts.jsonl")["prompt"], stored("trace.json")
    flags = ["--model", "tiny", "--device", "cpu", "--dtype", "float32", "--trace", "trace.json"]
    assert redraft("generate", question, *flags).status == 0
    now = json.loads(Path("trace.json").read_text())
    assert earlier.keys() <= now.keys() and earlier["format_version"] == now["format_version"]
    for old_step, step in zip(earlier["trace"], now["trace"], strict=True):
        assert step["confidence"] == pytest.approx(old_step.pop("confidence"), abs=1e-3)
        assert old_step.items() <= step.items()


def test_bench_still_reports_all_that_it_did(redraft):
    outcome = redraft("bench", "--model", "tiny", "--prompt-tokens", 8, "--max-tokens", 24, "--json")
    now, earlier = json.loads(outcome.out), stored("bench.json")
    assert earlier.keys() <= now.keys()
    for key in ("format_version", "model", "decoder", "prompt_tokens", "max_tokens", "batch"):
        assert now[key] == earlier[key]


def test_its_python_names_work():
    assert all(getattr(package, name) for name in NAMES["package"])
    assert all(callable(getattr(LLM, name)) for name in NAMES["methods"])
    assert set(NAMES["result"]) <= {*dir(Result), *(field.name for field in fields(Result))}
    assert set(NAMES["recipe"]) <= {field.name for field in fields(Recipe)}
    llm = LLM("tiny", **NAMES["settings"])
    request = llm.request("Sam has", Options(**NAMES["options"] | {"max_tokens": 4, "refresh_every": ()}))
    assert [result.prompt_tokens for _, result in llm.run([request])] == [
        len(llm.tokenizer.encode("Sam has"))
    ]


@pytest.mark.parametrize("spec", NAMES["decoders"])
def test_its_decoders_keep_their_keys_and_defaults(spec):
    assert parse_decoder(spec) == parse_decoder(spec.partition(":")[0])


@pytest.mark.parametrize("command", NAMES["flags"])
def test_its_commands_keep_their_flags(command):
    parameters = get_command(app).commands[command].params
    assert set(NAMES["flags"][command]) <= {
        flag for each in parameters for flag in (*each.opts, *each.secondary_opts)
    }

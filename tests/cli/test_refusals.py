"""Bad models and missing extras, as each command's user meets them: one line, and nothing written."""

import sys
from pathlib import Path

import pytest

from support import edited_copy, write_rows

COMMANDS = [
    ["generate", "--input", "in.jsonl", "--output", "out"],
    ["distill", "--prompts", "in.jsonl", "--output", "out"],
    ["eval", "--data", "in.jsonl", "--output", "out"],
    ["train", "--data", "in.jsonl", "--output", "out"],
    ["serve", "--port", "0"],
]


@pytest.fixture
def refused(redraft, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "response": "1"}])

    def run(*arguments):
        before = set(Path().iterdir())
        outcome = redraft(*arguments)
        assert outcome.status and not outcome.out and outcome.err.count("\n") == 1, outcome
        assert set(Path().iterdir()) == before
        return outcome.err

    return run


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, None, "gpt2"),
        ({"hidden_act": "gelu"}, None, "hidden_act"),
        ({"num_hidden_layers": "two"}, None, "config.json"),
        ({}, lambda weights: weights.pop("model.norm.weight"), "lacks tensor model.norm.weight"),
        (
            {},
            lambda weights: weights.update(spare=weights["model.norm.weight"] + 1),
            "unexpected tensor spare",
        ),
        ({"intermediate_size": 2**34}, None, " GB"),
        ({}, None, "truncated"),
    ],
)
def test_a_bad_model(command, config, tensors, message, refused, tmp_path):
    weights = edited_copy("sdar", tmp_path / "model", config, tensors) / "model.safetensors"
    weights.with_name("redraft.json").write_text('{"format_version": 1, "block_size": 4}')
    if message == "truncated":
        weights.write_bytes(weights.read_bytes()[:-100])
    assert message in refused(*command, "--model", "model")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_an_unreachable_hub(command, refused, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "cannot be downloaded" in refused(*command, "--model", "someone/model")


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("uvicorn", "serve", ["serve"]),
        ("peft", "train", [*COMMANDS[3], "--lora-rank", "2"]),
        ("datasets", "train", ["generate", "--input", "someone/rows"]),
        ("ray", "cluster", [*COMMANDS[1], "--ray"]),
    ],
)
def test_a_missing_extra(module, extra, arguments, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for importer in ("redraft.batch.cluster", "redraft.server.app"):
        monkeypatch.delitem(sys.modules, importer, raising=False)
    assert f"pip install '.[{extra}]'" in refused(*arguments, "--model", "tiny")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "a", "--temperature", "-1"], "temperature"),
        (["generate", "a", "--decoder", "redraft:keep=2"], "keep"),
        (["generate", "a", "--quantize", "int3"], "int8"),
        (["generate", "a", "--tensor-parallel", "3"], "1, 2, 4"),
        (["eval", "--limit", "0"], "limit"),
        ([*COMMANDS[3], "--learning-rate", "nan"], "learning_rate"),
    ],
)
def test_a_value_out_of_range(arguments, message, refused):
    assert message in refused(*arguments, "--model", "tiny")

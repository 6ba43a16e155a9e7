"""Constraints, tools and sampling options as flags."""

import json

import pytest

from redraft import RedraftError
from redraft.cli import flags
from redraft.cli.generate import generate
from support import write_rows

SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    import typer

    app = typer.Typer()
    app.command()(flags.expand_groups(generate))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))

    def lines(*arguments):
        app(["--model", "tiny", "--max-tokens", "96", *arguments], standalone_mode=False)
        return capsys.readouterr().out.splitlines()

    return lines


def test_one_prompt(run):
    assert [[*json.loads(line)] for line in run("Hi", "--json-schema", "schema.json", "-n", "2")] == [
        ["sure"]
    ] * 2
    [line] = run("Hi", "--logit-bias", '{"70": 100}', "--json", "--top-logprobs", "2", "--min-p", "0.1")
    assert {*json.loads(line)["token_ids"]} == {70} and len(json.loads(line)["top_logprobs"][0]) == 2


def test_rows(run, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    rows = list(map(json.loads, run("--input", "in.jsonl", "--choices", "x", "--choices", "y", "--n", "2")))
    assert [row["prompt"] for row in rows] == ["a", "a", "b", "b"] and {row["text"] for row in rows} <= {
        "x",
        "y",
    }
    tools = [{"type": "function", "function": {"name": "judge", "parameters": SCHEMA}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    lines = run("--input", "in.jsonl", "--tools", "tools.json", "--tool-choice", "judge")
    assert [json.loads(line)["tool_calls"][0]["function"]["name"] for line in lines] == ["judge"] * 2


def test_a_bad_constraint_is_refused_before_the_model_loads(run, tmp_path, monkeypatch):
    monkeypatch.setattr(flags.ModelFlags, "load", lambda self: pytest.fail("loaded"))
    (tmp_path / "bad.json").write_text('{"not": {}}')
    for flag, value, message in [
        ("--json-schema", "bad.json", '"not" is not supported'),
        ("--json-schema", "absent.json", "cannot read absent.json"),
        ("--regex", "(", "cannot enforce regex"),
        ("--tools", "schema.json", "tools must be a list"),
    ]:
        with pytest.raises(RedraftError, match=message):
            run("Hi", flag, value)

"""What may and may not change between stopping a job and running it again."""

import json
import os
import shutil
from pathlib import Path

import pytest

from redraft.batch import version_1
from redraft.batch.journal import Journal
from redraft.engine.request import Request
from support import edited_copy, write_rows

ROWS, SAVED = 6, 4
GENERATE = ["generate", "--input", "in.jsonl", "--output", "out", "--max-tokens", 8, "--ignore-eos"]
# Written by Redraft 0.1.0, stopped after three rows, with golden/llada2_moe at this path and time.
VERSION_1, ITS_FOLDER, ITS_TIME = Path(__file__).parent / "version_1", "/tmp/models/m", 1_700_000_000


@pytest.fixture
def decoded(monkeypatch):
    requests, result = [], Request.result
    monkeypatch.setattr(Request, "result", lambda request: requests.append(request) or result(request))
    return requests


@pytest.fixture
def interrupted(redraft, monkeypatch, tmp_path):
    """Runs the job, with `event` happening once `SAVED` rows are done."""
    edited_copy("llada2_moe", tmp_path / "m")
    write_rows(tmp_path / "in.jsonl", [{"prompt": "x" * n, "id": "y" * 2000} for n in range(1, ROWS + 1)])
    add = Journal.add

    def run(event):
        def watched(journal, *arguments):
            if len(journal.rows) == SAVED:
                event()
            add(journal, *arguments)

        with monkeypatch.context() as patched:
            patched.setattr(Journal, "add", watched)
            return redraft(*GENERATE, "--model", "m")

    return run


@pytest.fixture
def partial(interrupted):
    def stop():
        raise SystemExit(1)

    interrupted(stop)
    return Path("out.partial")


def prompts_written():
    return [len(json.loads(line)["prompt"]) for line in Path("out").read_text().splitlines()]


def test_the_same_weights_resume_under_any_name_and_time(partial, redraft, decoded):
    shutil.copytree("m", "again", copy_function=shutil.copyfile)
    outcome = redraft(*GENERATE, "--model", "./again", "--max-batch", 2)
    assert outcome.status == 0 and len(decoded) == ROWS - SAVED
    assert f"{ROWS} of {ROWS} answers were cut off" in outcome.err


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (lambda: Path("m/generation_config.json").write_text('{"eos_token_id": 7}'), [], "the end tokens ("),
        (lambda: Path("m/chat_template.jinja").write_text("{{ messages }}"), [], "the chat template"),
        (lambda: write_rows(Path("in.jsonl"), [{"prompt": "z"}]), [], "the rows"),
        (
            lambda: edited_copy("llada2_moe", Path("other"), tensors=lambda each: each[min(each)].add_(1)),
            ["--model", "other"],
            "the weights;",
        ),
        (lambda: None, ["--max-tokens", 9], "max_tokens (8, now 9)"),
        (lambda: None, ["--dtype", "bfloat16"], "dtype"),
        (lambda: None, ["--raw"], "the prompts;"),
    ],
)
def test_any_other_change_is_refused_by_name(change, flags, named, partial, redraft):
    saved = partial.read_bytes()
    change()
    outcome = redraft(*GENERATE, "--model", "m", *flags)
    assert outcome.status == 1 and f"differs in {named}" in outcome.err and partial.read_bytes() == saved


@pytest.mark.parametrize("start", [0, 3500], ids=["the header", "the middle"])
def test_damaged_rows_are_redone(start, partial, redraft, decoded):
    with partial.open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))
    assert redraft(*GENERATE, "--model", "m").status == 0
    assert prompts_written() == [*range(1, ROWS + 1)] and ROWS - SAVED < len(decoded) < ROWS


def test_a_row_that_is_changed_but_still_json_is_redone(partial, redraft, decoded):
    partial.write_bytes(partial.read_bytes().replace(b"yyy", b"yzy", 1))
    assert redraft(*GENERATE, "--model", "m").status == 0
    assert len(decoded) == ROWS - SAVED + 1 and b"yzy" not in Path("out").read_bytes()


def test_a_file_of_the_users_own_is_not_taken_for_a_journal(partial, redraft):
    partial.write_text("my notes")
    assert "not from this job" in redraft(*GENERATE, "--model", "m").err and partial.read_text() == "my notes"
    assert redraft(*GENERATE, "--model", "m", "--overwrite").status == 0


@pytest.mark.parametrize("second", [GENERATE, ["distill", "--prompts", "in.jsonl", "--output", "./out"]])
def test_a_second_run_is_refused_while_the_first_lives(second, interrupted, redraft):
    outcomes = []
    first = interrupted(lambda: outcomes.append(redraft(*second, "--model", "tiny", "--overwrite")))
    assert outcomes[0].status == 1 and "another run is writing" in outcomes[0].err
    assert first.status == 0 and len(prompts_written()) == ROWS


def test_a_file_that_appears_at_the_output_is_kept_and_so_are_the_rows(interrupted, redraft, decoded):
    outcome = interrupted(lambda: Path("out").write_text("precious"))
    assert outcome.status == 1 and "was kept" in outcome.err and Path("out").read_text() == "precious"
    Path("out").unlink()
    assert redraft(*GENERATE, "--model", "m").status == 0
    assert len(decoded) == len(prompts_written()) == ROWS


@pytest.mark.parametrize(("command", "flag"), [("generate", "--input"), ("distill", "--prompts")])
def test_a_version_1_journal_resumes(command, flag, redraft, decoded, monkeypatch, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    os.utime(edited_copy("llada2_moe", tmp_path / "m") / "model.safetensors", (ITS_TIME, ITS_TIME))
    Path("m/generation_config.json").write_text('{"eos_token_id": 53}')  # one that these weights do write
    describe = version_1.describe_job

    def from_its_folder(*arguments):
        return [[[ITS_FOLDER, *model[1:]], *rest] for model, *rest in describe(*arguments)]

    monkeypatch.setattr(version_1, "describe_job", from_its_folder)
    arguments = [command, flag, "in.jsonl", "--model", "m", "--max-batch", 1, "--output"]
    assert "another job" in redraft(*arguments, f"{command}.jsonl", "--max-tokens", 63).err
    assert redraft(*arguments, f"{command}.jsonl", "--max-tokens", 64).status == 0
    assert len(decoded) == 2  # the last row, and the one whose system prompt 0.1.0 left out
    assert redraft(*arguments, "whole", "--max-tokens", 64).status == 0
    assert Path(f"{command}.jsonl").read_text() == Path("whole").read_text()

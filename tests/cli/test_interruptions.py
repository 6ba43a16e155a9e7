"""Each long command, killed or out of room in mid-run, and then run again."""

import json
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

from redraft.engine.request import Request
from redraft.evaluation.word_problems import problems
from support import write_rows

ROWS = 8
ONE_AT_A_TIME = ["--model", "tiny", "--max-batch", "1", "--max-tokens", "256", "--no-prefix-cache"]
COMMANDS = {
    "generate": ["generate", "--input", "in.jsonl", *ONE_AT_A_TIME],
    "distill": ["distill", "--prompts", "in.jsonl", "--decoder", "spd", *ONE_AT_A_TIME],
    "eval": ["eval", "--data", "in.jsonl", *ONE_AT_A_TIME],
}
KILLED_IN_THE_FOURTH_ROW = """
import os, redraft.cli, redraft.engine.request as engine, redraft.evaluation.runs as runs
runs._warm_up = lambda *arguments: None  # which answers no row
begun, advance = set(), engine.Request.advance
def dying(request, *arguments):
    begun.add(request)
    if len(begun) == 4:
        os.kill(os.getpid(), 9)
    advance(request, *arguments)
engine.Request.advance = dying
redraft.cli.main()
"""


@pytest.fixture(autouse=True)
def questions(tmp_path):
    chosen = islice(problems("validation"), ROWS)
    write_rows(
        tmp_path / "in.jsonl", [{"prompt": each.question, "response": each.solution} for each in chosen]
    )


@contextmanager
def room_for(size):
    """The system refuses a write past this size, after taking what fits, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def answers(name):
    text = Path(name).read_text()
    return [each["text"] for each in json.loads(text)["runs"][0]["outcomes"]] if text[1] == "\n" else text


def finish(redraft, monkeypatch, command):
    """Runs it again, and returns how many rows that decoded."""
    decoded, result = [], Request.result
    redraft(*command, "--output", "whole")
    monkeypatch.setattr(Request, "result", lambda request: decoded.append(request) or result(request))
    monkeypatch.setattr("redraft.evaluation.runs._warm_up", lambda *arguments: None)
    assert not Path("out").exists()
    assert redraft(*command, "--output", "out").status == 0
    assert answers("out") == answers("whole")
    assert not list(Path().glob("*out.*"))
    return len(decoded)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_loses_no_finished_row(name, redraft, monkeypatch):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_THE_FOURTH_ROW, *COMMANDS[name], "--output", "out"]
    )
    assert killed.returncode == -signal.SIGKILL
    assert finish(redraft, monkeypatch, COMMANDS[name]) == ROWS - 3


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_loses_no_finished_row(name, redraft, monkeypatch):
    with room_for(3000):
        stopped = redraft(*COMMANDS[name], "--output", "out")
    assert stopped.status == 1 and "make room" in stopped.err and stopped.err.count("\n") == 1
    kept = Path("out.partial").read_text().count("\n") - 1
    assert 0 < kept < ROWS
    assert finish(redraft, monkeypatch, COMMANDS[name]) == ROWS - kept


def test_a_report_never_stands_in_the_way_of_the_results(redraft, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("redraft.cli.evaluate.write_json", full)
        assert redraft(*COMMANDS["eval"], "--output", "out", "--report", "page.html").status == 1
    assert redraft(*COMMANDS["eval"], "--output", "out", "--report", "page.html").status == 0
    assert Path("page.html").exists() and len(answers("out")) == ROWS


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("room", [100, 100_000], ids=["for the curves", "for the state"])
def test_a_full_disk_keeps_trainings_last_save(room, redraft):
    train = ["train", "--model", "tiny-base", "--data", "in.jsonl", "--batch-size", "2", "--output"]
    assert redraft(*train, "out", "--steps", 1).status == 0
    saved = {path: path.read_bytes() for path in Path("out").iterdir() if path.is_file()}
    with room_for(room):
        stopped = redraft(*train, "out", "--steps", 3)
    assert stopped.status == 1 and "make room" in stopped.err and stopped.err.count("\n") == 1
    assert {path: path.read_bytes() for path in Path("out").iterdir() if path.is_file()} == saved
    assert redraft(*train, "out", "--steps", 3).status == 0
    assert json.loads(Path("out/redraft.json").read_text())["training"][-1]["steps"] == 3

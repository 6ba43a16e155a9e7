"""What `eval` stores, resumes and sets side by side."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from redraft import LLM
from redraft.batch.journal import Journal
from redraft.evaluation.report import page
from redraft.evaluation.results import read_results
from support import edited_copy, write_rows

STORED = Path(__file__).parents[1] / "evaluation" / "stored"
WORDS = ["eval", "--model", "tiny", "--limit", 3, "--max-tokens", 256]
SWEEP = ["--decoder", "threshold:threshold=0.3/0.9"]


def runs(name="out.json"):
    return json.loads(Path(name).read_text())["runs"]


def curve_names(outcome):
    assert outcome.status == 0, outcome.err
    return re.findall(r"^AUP \d+: (.*), threshold", outcome.out, re.MULTILINE)


@pytest.fixture
def own(redraft):
    def run(*arguments, model="tiny", answer="Paris"):
        write_rows(Path("rows.jsonl"), [{"question": "Capital?", "answer": answer}])
        write_rows(Path("shots.jsonl"), [{"question": "Of Italy?", "answer": "Rome"}])
        flags = ["--data", "rows.jsonl", "--shots-data", "shots.jsonl", "--max-tokens", 8]
        return redraft("eval", "--model", model, *flags, *SWEEP, *arguments)

    return run


def test_the_result_names_its_grader_and_each_items_answers(own, redraft):
    assert "1 question. Graded by contains: " in own("--output", "own.json").out
    assert json.loads(Path("own.json").read_text())["exam"]["grader"] == "contains"
    redraft(*WORDS, "--output", "out.json")
    assert [(each["expected"], each["extracted"]) for each in runs()[0]["outcomes"]] == [
        (answer, answer) for answer in ("35", "11", "52")
    ]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--dtype", "bfloat16"], ["tiny dtype=float32", "tiny dtype=bfloat16"]),
        (["--block-size", 8], ["tiny block_size=32", "tiny block_size=8"]),
        (["--max-tokens", 4], ["tiny max_tokens=8", "tiny max_tokens=4"]),
        (["--shots", 1], ["tiny shots=0", "tiny shots=1"]),
        (["--cache", "none"], ["tiny", "tiny cache=none"]),
        (["--quantize", "int8"], ["tiny", "tiny quantize=int8"]),
        (["--max-batch", 1], ["tiny max_batch=64", "tiny max_batch=1"]),
        (["--no-prefix-cache"], ["tiny prefix_cache=True", "tiny prefix_cache=False"]),
        ([], ["tiny (out.json)", "tiny (this run)"]),
    ],
)
def test_two_evaluations_are_two_curves_named_by_what_differs(flags, names, own):
    own("--dtype", "float32", "--output", "out.json")
    assert curve_names(own("--dtype", "float32", *flags, "--compare", "out.json")) == names


def test_models_of_one_name_are_told_apart(own):
    def doubled(weights):
        weights["model.norm.weight"] *= 2

    first, second = (
        edited_copy("sdar", Path("runA/final")),
        edited_copy("sdar", Path("runB/final"), tensors=doubled),
    )
    own("--block-size", 4, "--output", "out.json", model=first)
    again = ["--block-size", 4, "--compare", "out.json"]
    assert curve_names(own(*again, model=second)) == ["runA/final", "runB/final"]
    shutil.copy(second / "model.safetensors", first)
    before, after = curve_names(own(*again, model=first))
    assert before != after and re.fullmatch(r"final@\w{7}", after)


def test_a_decoder_gains_nothing_from_the_one_before(redraft):
    redraft(*WORDS, "--decoder", "spd", "--decoder", "spd:threshold=0.5", "--output", "out.json")
    first, second = (run["metrics"]["positions_fed"] for run in runs())
    assert first == second


def test_results_on_another_answer_key_are_refused(own):
    own("--output", "out.json")
    outcome = own("--compare", "out.json", answer="Lyon")
    assert outcome.status == 1 and "for question 1 it expects 'Paris', not 'Lyon'" in outcome.err


def test_results_of_version_1_open_and_are_graded_again(redraft, caplog):
    stored = json.loads((STORED / "results-1.json").read_text())
    assert "3 questions" in page(read_results(STORED / "results-1.json"))
    stored["runs"][1]["outcomes"][0]["correct"] = False
    Path("old.json").write_text(json.dumps(stored))
    outcome = redraft(*WORDS, *SWEEP, "--compare", "old.json", "--report", "out.html")
    assert len(curve_names(outcome)) == 2 and "changed 1 of its verdicts" in caplog.text
    assert re.findall(r"=0\.[39] +([\d.]+)", outcome.out)[:2] == ["66.7", "100.0"]


@pytest.fixture
def interrupted(redraft, monkeypatch):
    """An evaluation that has stopped after two of its three questions."""
    with monkeypatch.context() as patch:
        add = Journal.add

        def until_two(journal, index, row):
            if len(journal.rows) == 2:
                raise OSError("disk full")
            add(journal, index, row | {"seconds": 1000.0, "latency": 1000.0})

        patch.setattr(Journal, "add", until_two)
        assert redraft(*WORDS, "--output", "out.json").status == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--max-batch", 1], "max_batch (64, now 1)"), (["--no-prefix-cache"], "prefix_cache")],
)
def test_resuming_at_another_speed_setting_is_refused(flags, named, interrupted, redraft):
    assert named in redraft(*WORDS, "--output", "out.json", *flags).err
    assert redraft(*WORDS, "--output", "out.json").status == 0
    assert [each["seconds"] for each in runs()[0]["outcomes"]].count(1000) == 2


def test_resuming_on_another_machine_keeps_the_answers_but_not_their_times(interrupted, redraft, monkeypatch):
    monkeypatch.setattr(LLM, "machine", {"hardware": "another", "versions": "later"})
    assert "The speeds leave out 2 answers" in redraft(*WORDS, "--output", "out.json").out
    [run] = runs()
    assert (run["hardware"], run["metrics"]["items"], run["metrics"]["timed"]) == ("another", 3, 1)
    assert run["metrics"]["mean_latency"] < 1000


def test_an_unfinished_evaluation_of_version_1_resumes(redraft):
    """Its digest covers the model's path and file time, which are filled in here as 0.1.0 wrote them."""
    folder = LLM("tiny").checkpoint.folder.resolve()
    job = (STORED / "job-1.json").read_text().strip().replace('"FOLDER"', json.dumps(str(folder)))
    job = job.replace('"TIME"', str((folder / "model.safetensors").stat().st_mtime_ns))
    header = json.dumps({"format_version": 1, "job": hashlib.sha256(job.encode()).hexdigest()})
    rows = (STORED / "partial-1.jsonl").read_text()
    Path("out.json.partial").write_text(f"{header}\n{rows}")
    outcome = redraft(*WORDS, *SWEEP, "--dtype", "float32", "--output", "out.json")
    assert outcome.status == 0, outcome.err
    first, second = runs()
    saved = [row for _, row in sorted(map(json.loads, rows.splitlines()), key=lambda entry: entry[0])]
    assert [each["seconds"] for each in first["outcomes"]] == [row["seconds"] for row in saved[:3]]
    assert first["max_batch"] is None and (second["max_batch"], second["metrics"]["timed"]) == (64, 2)


def test_an_evaluation_knows_its_drafter_by_content(llama, drafter, monkeypatch, redraft):
    write_rows(Path("rows.jsonl"), [{"question": "Capital?", "answer": "Paris"}])
    command = ["eval", "--model", llama, "--data", "rows.jsonl", "--max-tokens", 8, "--output"]
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "discard", lambda journal: None)
        assert redraft(*command, "out.json", "--drafter", drafter).status == 0
    Path("out.json").unlink()
    assert "the drafter" in redraft(*command, "out.json").err
    assert redraft(*command, "out.json", "--drafter", shutil.copytree(drafter, "moved")).status == 0
    assert runs()[0]["drafter"] == LLM(llama, drafter=drafter).drafter_digest

    compared = redraft(*command, "plain.json", "--compare", "out.json").out
    assert "drafter=none" in compared and f"drafter={runs()[0]['drafter'][7:14]}" in compared

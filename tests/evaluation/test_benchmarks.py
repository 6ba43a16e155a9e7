"""The graders on the published data, where it is at hand."""

import pytest

from redraft.data.rows import read_rows
from redraft.evaluation import items
from redraft.evaluation.runs import grade
from redraft.evaluation.tasks import EvalConfig
from support import BENCHMARKS

pytestmark = pytest.mark.skipif(not BENCHMARKS.exists(), reason="the benchmarks' data is not here")
SETS = {
    "gsm8k": ("gsm8k/test.jsonl", 1319),
    "math500": ("math500/test.jsonl", 500),
    "minerva-algebra": ("math_algebra/test.jsonl", 1187),
    "asdiv": ("asdiv/ASDiv.xml", 2305),
    "humaneval": ("humaneval/HumanEval.jsonl.gz", 164),
    "mbpp": ("mbpp_sanitized/sanitized-mbpp.json", 427),
}


def config(task, **settings):
    return EvalConfig(task, str(BENCHMARKS / SETS[task][0]), run_code=True, **settings)


def verdicts(graded, texts):
    return [outcome["correct"] for outcome in grade(graded, [{"text": text} for text in texts])]


@pytest.mark.parametrize("task", SETS)
def test_every_reference_passes_and_wrong_and_empty_answers_fail(task):
    _, graded = config(task).questions()
    assert len(graded) == SETS[task][1]
    texts = [item.solution for item in graded]
    if task == "asdiv":  # with its units
        texts = [f"The answer is {row.text('answer')}." for row in config(task).rows()]
    assert [
        item.answer for item, right in zip(graded, verdicts(graded, texts), strict=True) if not right
    ] == []
    assert not any(verdicts(graded, [""] * len(graded)))
    wrong = "def nothing(): pass" if task in ("humaneval", "mbpp") else r"So \boxed{987654}."
    assert not any(verdicts(graded, [wrong] * len(graded)))


def test_the_published_gsm8k_labels_are_reproduced():
    for row in read_rows(BENCHMARKS / "graded_outputs/gsm8k_model_solutions.jsonl"):
        item = items.Item("", "", row.text("ground_truth").rpartition("A: ")[2].strip())
        for output in (value for value in row.fields.values() if isinstance(value, dict)):
            assert item.answered_by(output["solution"]) == output["is_correct"], output


def test_the_published_humaneval_labels_are_reproduced():
    """Task 133 is labelled solved, but lacks an import when it runs alone."""
    rows = read_rows(BENCHMARKS / "graded_outputs/humaneval_gpt4.jsonl")
    ours = verdicts([items.humaneval(row) for row in rows], [row.text("solution") for row in rows])
    differing = [
        row.text("task_id") for row, right in zip(rows, ours, strict=True) if right != row.get("is_solved")
    ]
    assert differing == ["HumanEval/133"]


def test_each_papers_prompts():
    [row], [item] = config("gsm8k", limit=1).questions()
    assert row.prompt() == f"Question: {item.question}\nLet's think step by step\nAnswer:"
    [row], [first] = config(
        "gsm8k", limit=1, style="rdd", shots_data=str(BENCHMARKS / "gsm8k/train.jsonl")
    ).questions()
    assert row.prompt().count("Question: ") == 6 and "<<" not in row.prompt() and first == item

    rows, graded = config("mbpp", style="rdd").questions()
    assert (
        len(graded) == 427 - 3
        and rows[0].prompt().count("[DONE]") == 3
        and rows[0].prompt().endswith("[BEGIN]\n")
    )
    assert config("math500", style="rdd", limit=1).questions()[0][0].prompt().count("Problem:\n") == 5

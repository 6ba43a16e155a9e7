"""The JSON of an evaluation: what it holds, and when an earlier one may stand beside it."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from redraft.errors import RedraftError, require
from redraft.evaluation.items import Item
from redraft.evaluation.metrics import COUNTING, summarise
from redraft.evaluation.runs import Run, grade
from redraft.evaluation.tasks import EvalConfig
from redraft.utils.files import read_json

log = logging.getLogger(__name__)

RESULTS_VERSION = 2
Results = dict[str, Any]


def results_of(config: EvalConfig, items: Sequence[Item], runs: Sequence[Run], model: str | None) -> Results:
    """`model` is as the user named it. Of any path, only as much is kept as tells two of them apart."""
    files = {
        key: Path(path).name
        for key in ("data", "shots_data")
        if (path := getattr(config, key)) and Path(path).exists()
    }
    graders = graders_of(items)
    return {
        "format_version": RESULTS_VERSION,
        "exam": asdict(config) | files | {"shots": config.wording.shots, "grader": ", ".join(graders)},
        "graders": graders,
        "counting": COUNTING,
        "questions_digest": _questions_digest(items),
        "questions": [item.question for item in items],
        "runs": [run | {"location": "/".join(Path(model or run["model"]).parts[-2:])} for run in runs],
    }


def graders_of(items: Sequence[Item]) -> dict[str, str]:
    """Each one's name and rule."""
    return {item.grader.name: item.grader.rule for item in items}


def describe_graders(graders: dict[str, str]) -> str:
    return " ".join(f"Graded by {name}: {rule}." for name, rule in graders.items())


def read_results(path: Path) -> Results:
    """Of any version. Version 1 lacks the graders, the answer key, and some of each run's settings."""
    path.stat()
    results = read_json(path)
    require(
        {"format_version", "runs", "questions_digest"} <= results.keys(),
        f"{path} is not a file of eval results",
    )
    require(
        results["format_version"] in (1, RESULTS_VERSION), f"{path} was written by a later Redraft; upgrade"
    )
    try:
        asked = {key: results["exam"][key] for key in ("style", "shots", "raw")}
        for run in results["runs"]:
            run.setdefault("settings", asked)
            run["metrics"] = summarise(run["outcomes"])
    except (KeyError, TypeError, ZeroDivisionError):
        raise RedraftError(f"{path} lacks part of its results; run that evaluation again") from None
    return results


def comparable_runs(path: Path, items: Sequence[Item]) -> list[Run]:
    """An earlier evaluation's runs, if its questions and answer key are these.

    Its texts are graded again, so that every score in a table comes from the same grader.
    """
    results = read_results(path)
    require(
        results["questions_digest"] == _questions_digest(items),
        f"{path} is about other questions; use the same task and limit",
    )
    runs, changed = [], 0
    for run in results["runs"]:
        for number, (item, outcome) in enumerate(zip(items, run["outcomes"], strict=False), 1):
            key = outcome.get("expected", item.answer)
            require(
                key == item.answer,
                f"{path} was graded against another answer key: for question {number} it expects "
                f"{key[:40]!r}, not {item.answer[:40]!r}; use the same answers and grader, or run it again",
            )
        require(len(run["outcomes"]) == len(items), f"{path} lacks some answers; run that evaluation again")
        outcomes = grade(items, run["outcomes"])
        changed += sum(
            new["correct"] != old["correct"] for new, old in zip(outcomes, run["outcomes"], strict=True)
        )
        runs.append(run | {"outcomes": outcomes, "metrics": summarise(outcomes), "file": path})
    if changed:
        log.warning("%s was graded again as this run is, which changed %d of its verdicts", path, changed)
    return runs


def _questions_digest(items: Sequence[Item]) -> str:
    return hashlib.sha256(json.dumps([item.question for item in items]).encode()).hexdigest()

"""Puts an exam to a model under several decoders, and stores the results."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redraft.decoding import Decoder, parse_decoder
from redraft.engine.options import Options
from redraft.errors import require
from redraft.evaluation.items import Item
from redraft.evaluation.metrics import COUNTING, Outcome, summarise
from redraft.evaluation.programs import Tests
from redraft.evaluation.tasks import Exam
from redraft.files import read_json
from redraft.jobs import Job
from redraft.journal import Journal
from redraft.llm import LLM
from redraft.rows import Row

if TYPE_CHECKING:
    from redraft.cluster import Cluster

RESULTS_VERSION = 1
WARM_UP_PROMPTS = 64
Results = dict[str, Any]


def sweep(spec: str) -> list[Decoder]:
    """One decoder for each value where slashes list several, as in `spd:threshold=0/0.5/0.9`."""
    name, _, settings = spec.partition(":")
    pairs = (setting.partition("=") for setting in settings.split(","))
    choices = ([key + equals + value for value in values.split("/")] for key, equals, values in pairs)
    return [parse_decoder(f"{name}:{','.join(chosen)}") for chosen in product(*choices)]


class Evaluation:
    """Decodes first and grades afterwards, so that grading never counts as the model's time."""

    def __init__(
        self,
        llm: "LLM | Cluster",
        exam: Exam,
        questions: tuple[list[Row], list[Item]],
        specs: Sequence[str],
        options: Options,
    ) -> None:
        self.exam, (rows, self.items) = exam, questions
        self.runs = [(spec, decoder) for spec in specs or [str(llm.decoder)] for decoder in sweep(spec)]
        # Sampling gets a seed, so that the results can be had again.
        options = replace(options, stop=options.stop + exam.wording.stops, seed=options.seed or 0)
        if exam.style == "rdd" and not options.max_tokens:
            options = replace(options, max_tokens=256)
        self.job = Job(llm, rows, Row.prompt if exam.raw else Row.messages, options)
        self.size = len(self.runs) * len(rows)

    def identity(self) -> object:
        return ["eval", self.job.identity(), [str(decoder) for _, decoder in self.runs]]

    def run(
        self, journal: Journal | None = None, tick: Callable[[Decoder], None] = lambda decoder: None
    ) -> Results:
        count, outcomes = len(self.items), dict(journal.rows if journal else {})
        for number, (_, decoder) in enumerate(self.runs):
            done = {index - number * count for index in outcomes}
            for index, outcome in decode(self.job, decoder, done):
                outcomes[number * count + index] = outcome
                if journal:
                    journal.add(number * count + index, outcome)
                tick(decoder)
        graded = grade(self.items * len(self.runs), [outcomes[index] or {} for index in range(self.size)])
        return self._results([graded[start : start + count] for start in range(0, self.size, count)])

    def _results(self, by_run: list[list[Outcome]]) -> Results:
        llm, options = self.job.llm, self.job.options
        shared = {
            "model": llm.checkpoint.name,
            "dtype": str(llm.dtype).removeprefix("torch."),
            "quantize": llm.quantize,
        }
        shared |= llm.machine | {"max_batch": llm.max_batch}
        runs = [
            shared
            | {"curve": spec, "decoder": str(decoder), "options": asdict(replace(options, decoder=None))}
            | {"metrics": summarise(outcomes), "outcomes": outcomes}
            for (spec, decoder), outcomes in zip(self.runs, by_run, strict=True)
        ]
        # A folder's path is no reader's business.
        files = {
            key: Path(path).name
            for key in ("data", "shots_data")
            if (path := getattr(self.exam, key)) and Path(path).exists()
        }
        return {
            "format_version": RESULTS_VERSION,
            "exam": asdict(self.exam) | files | {"shots": self.exam.wording.shots},
            "counting": COUNTING,
            "questions_digest": digest(self.items),
            "questions": [item.question for item in self.items],
            "runs": runs,
        }


def decode(job: Job, decoder: Decoder, done: Container[int] = ()) -> Iterator[tuple[int, Outcome]]:
    """An item's `seconds` is the time since the one before finished, so their sum is the run's."""
    options = replace(job.options, decoder=decoder)
    if job.llm.device.type == "cuda" and any(index not in done for index in range(len(job.rows))):
        list(job.llm.answer(job.prompts[:WARM_UP_PROMPTS], options))  # compiles kernels and captures graphs
    last = time.perf_counter()
    for index, result in job.results(done, options):
        kept = ("text", "finish_reason", "steps", "forwards", "positions_fed", "fallbacks", "rollbacks")
        timing = {"latency": result.seconds, "seconds": time.perf_counter() - last}
        yield index, {key: getattr(result, key) for key in kept} | {"tokens": len(result.token_ids)} | timing
        last = time.perf_counter()


def grade(items: Sequence[Item], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Programs run side by side. math-verify's time limit works only on the main thread."""
    pairs = [(id(item), outcome["text"]) for item, outcome in zip(items, outcomes, strict=True)]
    distinct = dict(zip(pairs, items, strict=True))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        running = {
            pair: pool.submit(item.answered_by, pair[1])
            for pair, item in distinct.items()
            if isinstance(item.answer, Tests)
        }
        right = {
            pair: running[pair].result() if pair in running else item.answered_by(pair[1])
            for pair, item in distinct.items()
        }
    return [outcome | {"correct": right[pair]} for pair, outcome in zip(pairs, outcomes, strict=True)]


def digest(items: Sequence[Item]) -> str:
    return hashlib.sha256(json.dumps([item.question for item in items]).encode()).hexdigest()


def read_results(path: Path, items: Sequence[Item] | None = None) -> Results:
    """With `items`, results on other questions are refused, since they cannot be compared."""
    path.stat()
    results = read_json(path)
    require(
        {"format_version", "runs", "questions_digest"} <= results.keys(),
        f"{path} is not a file of eval results",
    )
    require(results["format_version"] == RESULTS_VERSION, f"{path} was written by a later Redraft; upgrade")
    require(
        items is None or results["questions_digest"] == digest(items),
        f"{path} is about other questions; use the same task and limit",
    )
    return results

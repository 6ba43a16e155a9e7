"""Asks a model a task's questions under several decoders."""

import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from redraft.batch.job import BatchJob
from redraft.batch.journal import Journal
from redraft.data.rows import Row
from redraft.decoding import Decoder, parse_decoder
from redraft.engine.extent import DEFAULT_MAX_TOKENS
from redraft.engine.options import Options
from redraft.evaluation.graders import Code
from redraft.evaluation.items import Item
from redraft.evaluation.metrics import Outcome, summarise
from redraft.evaluation.tasks import EvalConfig, Questions
from redraft.llm import LLM
from redraft.utils.identity import Identity

if TYPE_CHECKING:
    from redraft.batch.cluster import Cluster

WARM_UP_PROMPTS = 64
WARM_UP_TOKENS = 8
KEPT = (
    "text",
    "finish_reason",
    "steps",
    "forwards",
    "draft_forwards",
    "positions_fed",
    "fallbacks",
    "rollbacks",
)
Run = dict[str, Any]  # one decoder's, as it is stored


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
        config: EvalConfig,
        questions: Questions,
        specs: Sequence[str],
        options: Options,
        engine: Identity,
    ) -> None:
        """`engine` holds the settings that change the speed, such as the batch size."""
        self.config, self.engine = config, engine
        rows, self.items = questions
        self.runs = [(spec, decoder) for spec in specs or [str(llm.decoder)] for decoder in sweep(spec)]
        # Sampling gets a seed, so that the results can be had again.
        options = replace(options, stop=options.stop + config.wording.stops, seed=options.seed or 0)
        prompt_of = Row.prompt if config.raw else Row.question
        self.job = BatchJob(llm, rows, prompt_of, options)
        models_limit = DEFAULT_MAX_TOKENS[llm.config.attention]
        if not options.max_tokens and config.max_tokens not in (None, models_limit):
            room = llm.config.context - max(map(len, self.job.prompts))
            self.job = BatchJob(
                llm, rows, prompt_of, replace(options, max_tokens=min(config.max_tokens or room, room))
            )
        self.size = len(self.runs) * len(rows)
        self._job_identity = self.job.identity()

    def journal(self, output: Path, overwrite: bool) -> Journal:
        """The speeds are results too, so a run resumes only under the same engine and drafter."""
        identity = self._job_identity | self.engine | {"decoder": [str(decoder) for _, decoder in self.runs]}
        if drafter := self.job.llm.drafter_digest:
            identity["the drafter"] = drafter
        return Journal(
            output,
            identity,
            overwrite,
            self._version_1_identities,
            version_1_holds=lambda index: self.job.asks_as_version_1(index % len(self.items)),
        )

    def _version_1_identities(self) -> list[object]:
        decoders = [[str(decoder) for _, decoder in self.runs]]
        if self.job.llm.config.autoregressive and len(self.runs) == 1:
            decoders.append(["threshold:threshold=0.9"])  # then an autoregressive model's default
        jobs: list[Any] = self.job.version_1_identities()
        if self.job.options.max_tokens == DEFAULT_MAX_TOKENS[self.job.llm.config.attention]:
            jobs += [[model, options | {"max_tokens": None}, *rest] for model, options, *rest in jobs]
        return [["eval", *each] for each in product(jobs, decoders)]

    def run(
        self, journal: Journal | None = None, tick: Callable[[Decoder], None] = lambda decoder: None
    ) -> list[Run]:
        count, outcomes = len(self.items), dict(journal.rows if journal else {})
        machine = self.job.llm.machine | {"max_batch": self.job.llm.max_batch}
        for number, (_, decoder) in enumerate(self.runs):
            done = {index - number * count for index in outcomes}
            for index, decoded in decode(self.job, decoder, done):
                outcomes[number * count + index] = outcome = decoded | {"machine": machine}
                if journal:
                    journal.add(number * count + index, outcome)
                tick(decoder)
        graded = grade(self.items * len(self.runs), [outcomes[index] or {} for index in range(self.size)])
        return [
            self._describe(spec, decoder) | _timed_alike(graded[start : start + count], machine)
            for (spec, decoder), start in zip(self.runs, range(0, self.size, count), strict=True)
        ]

    def _describe(self, spec: str, decoder: Decoder) -> Run:
        llm, config = self.job.llm, self.config
        traits = {key: getattr(llm.config, key) for key in ("block_size", "attention", "grid")}
        return {
            "model": llm.checkpoint.name,
            "weights": self._job_identity["the weights"],
            "drafter": llm.drafter_digest,
            "adapter": llm.adapter_digest,
            "dtype": self._job_identity["dtype"],
            "quantize": llm.quantize,
            "settings": traits | {"style": config.style, "shots": config.wording.shots, "raw": config.raw},
            "engine": self.engine,
            "curve": spec,
            "decoder": str(decoder),
            "options": asdict(replace(self.job.options, decoder=None)),
        }


def _timed_alike(outcomes: list[Outcome], current: dict[str, Any]) -> Run:
    """A run that was resumed elsewhere keeps all its answers, but the times of one machine only."""
    machines = [outcome.pop("machine", None) for outcome in outcomes]  # Redraft 0.1.0 noted none
    kept = current if current in machines else next(filter(None, machines), None)
    for outcome, machine in zip(outcomes, machines, strict=True):
        if machine != kept:
            outcome.update(seconds=None, latency=None)
    return (kept or dict.fromkeys(current)) | {"metrics": summarise(outcomes), "outcomes": outcomes}


def decode(job: BatchJob, decoder: Decoder, done: Container[int] = ()) -> Iterator[tuple[int, Outcome]]:
    """An item's `seconds` is the time since the one before finished, so their sum is the run's."""
    options = replace(job.options, decoder=decoder)
    if any(index not in done for index in range(len(job.rows))):
        _warm_up(job, options)
    job.llm.reset_prefix_cache()  # or each decoder would gain from the work of the one before
    last = time.perf_counter()
    for index, result in job.results(done, options):
        timing = {"latency": result.seconds, "seconds": time.perf_counter() - last}
        yield index, {key: getattr(result, key) for key in KEPT} | {"tokens": len(result.token_ids)} | timing
        last = time.perf_counter()


def _warm_up(job: BatchJob, options: Options) -> None:
    """So that compiling kernels counts against no decoder. A GPU also captures graphs for each batch size."""
    prompts = job.prompts[:WARM_UP_PROMPTS]
    if job.llm.device.type != "cuda":
        prompts = prompts[:1]
        room = options.max_tokens or job.llm.config.context - len(prompts[0])
        options = replace(options, max_tokens=min(WARM_UP_TOKENS, room))
    list(job.llm.answer(prompts, options))


def grade(items: Sequence[Item], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Programs run side by side. math-verify's time limit works only on the main thread."""
    pairs = [(id(item), outcome["text"]) for item, outcome in zip(items, outcomes, strict=True)]
    distinct = dict(zip(pairs, items, strict=True))
    pool, cancelled = ThreadPoolExecutor(os.cpu_count()), Event()
    try:
        running = {
            pair: pool.submit(item.verdict, pair[1], cancelled)
            for pair, item in distinct.items()
            if isinstance(item.grader, Code)
        }
        verdicts = {
            pair: running[pair].result() if pair in running else item.verdict(pair[1])
            for pair, item in distinct.items()
        }
    finally:  # on Ctrl-C, queued programs never start and running ones are killed
        pool.shutdown(wait=False, cancel_futures=True)
        cancelled.set()
        pool.shutdown()
    return [
        outcome | {"expected": item.answer} | verdicts[pair]._asdict()
        for pair, item, outcome in zip(pairs, items, outcomes, strict=True)
    ]

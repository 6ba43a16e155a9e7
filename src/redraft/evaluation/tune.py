"""Finds the fastest decoder within a stated loss on half of the prompts, and confirms it on the rest."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

from redraft.batch.job import BatchJob
from redraft.data.rows import Row
from redraft.decoding import Decoder, EntropyBound, Speculative
from redraft.engine.options import Options
from redraft.engine.suitability import why_unsuited
from redraft.errors import require
from redraft.evaluation.answers import marked_answer, same_answer
from redraft.evaluation.items import Item
from redraft.evaluation.metrics import Outcome, loss_margin, total_of, wilson
from redraft.evaluation.runs import decode, grade, sweep
from redraft.llm import LLM
from redraft.utils.identity import digest

[CAREFUL] = sweep("threshold:threshold=0.99")
# Each from careful to bold. The second list is only for a model that was trained to revise.
ANY_MODEL = [
    "threshold:threshold=0.95/0.9/0.8/0.7/0.6/0.5/0.3",
    "factor:factor=0.5/1/2/4",
    "rdd:factor=1/2/4",
]
REVISING = {
    "spd": ["spd:threshold=0.9/0.7/0.5/0.3/0", "redraft:threshold=0.9/0.7/0.5/0.3/0"],
    "edit": ["edit:threshold=0.9/0.7/0.5/0.3", "edit:threshold=0.5/0.3,edit_threshold=0"],
}
REVISING["redraft"] = REVISING["spd"]
REVISING["reshape"] = ["reshape:threshold=0.9/0.7/0.5/0.3"]
# For a model whose noise is random tokens: changes to its own sampler.
SAMPLER_SETTINGS: dict[str, tuple[Any, ...]] = {
    "entropy_bound": (0.3, 1.0, 3.0, 10.0),
    "confidence_threshold": (0.02, 0.05, 0.2),
    "steps": (24, 12, 6),
}
FEWEST_PROMPTS = 20


class Trial(NamedTuple):
    decoder: Decoder
    held_apart: bool
    loss: float  # in points, against careful decoding
    margin: float  # of the loss, at 95%
    tokens_per_forward: float
    speed_up: float


@dataclass
class Half:
    job: BatchJob
    items: list[Item] | None
    held_apart: bool
    cost: Literal["seconds", "forwards"]
    reference: Decoder

    def __post_init__(self) -> None:
        self.careful = self._decode(self.reference)

    def check_headroom(self, max_loss: float) -> None:
        """Where careful decoding does no better than a fixed answer, no decoder can be seen to do worse."""
        count = len(self.careful)
        if self.items:
            labels = self.items[0].grader.labels
            good, guessed = total_of(self.careful, "correct"), 100 * self._commonest_share() if labels else 0
            found = f"gets {good} of {count} right" + f", where one fixed answer gets {guessed:.0f}%" * bool(
                labels
            )
            advice = "read its answers with `redraft eval --report`, or leave yours out to tune by agreement"
        else:
            good, guessed = sum(bool(outcome["text"].strip()) for outcome in self.careful), 0
            found, advice = f"answers {good} of {count} prompts", "check the prompts with `redraft generate`"
        require(
            100 * wilson(good, count)[0] - guessed > max_loss,
            f"these prompts cannot show a loss of {max_loss:g} points: careful decoding {found}; {advice}",
        )

    def trial(self, decoder: Decoder) -> Trial:
        outcomes = self._decode(decoder)
        losses = [
            100
            * (
                careful["correct"] - tried["correct"]
                if self.items
                else 1 - agreement(tried["text"], careful["text"])
            )
            for careful, tried in zip(self.careful, outcomes, strict=True)
        ]
        speed = total_of(outcomes, "tokens") / total_of(outcomes, "forwards")
        speed_up = total_of(self.careful, self.cost) / total_of(outcomes, self.cost)
        return Trial(decoder, self.held_apart, statistics.fmean(losses), loss_margin(losses), speed, speed_up)

    def _commonest_share(self) -> float:
        return max(Counter(item.answer.casefold() for item in self.items or []).values()) / len(self.careful)

    def _decode(self, decoder: Decoder) -> list[Outcome]:
        outcomes = [outcome for _, outcome in sorted(decode(self.job, decoder))]
        return grade(self.items, outcomes) if self.items else outcomes


def tune(
    llm: LLM,
    rows: Sequence[Row],
    items: Sequence[Item] | None,
    options: Options,
    max_loss: float,
    cost: Literal["seconds", "forwards"],
    raw: bool = False,
) -> Iterator[Trial]:
    """Yields every trial. The last is the answer if it is held apart and within the loss; else none is."""
    parts = halves(rows, max_loss)
    require(
        llm.config.block_size > 1,
        f"{llm.checkpoint.name} decodes one token at a time, so there is nothing to tune",
    )
    jobs = [
        BatchJob(llm, [rows[i] for i in part], Row.raw_prompt if raw else Row.question, options)
        for part in parts
    ]
    choosing, confirming = (
        Half(job, [items[i] for i in part] if items else None, part is parts[1], cost, careful_decoder(llm))
        for job, part in zip(jobs, parts, strict=True)
    )
    for half in (choosing, confirming):
        half.check_headroom(max_loss)
    passed = []
    for decoders in candidates(llm):
        for decoder in decoders:
            yield (trial := choosing.trial(decoder))
            if trial.loss - trial.margin > max_loss:
                break  # bolder settings would lose more
            if trial.loss <= max_loss and trial.speed_up > 1:
                passed.append(trial)
    for candidate in sorted(passed, key=lambda trial: -trial.speed_up):
        yield (trial := confirming.trial(candidate.decoder))
        if trial.loss <= max_loss:
            return


def careful_decoder(llm: LLM) -> Decoder:
    """What losses are measured against."""
    return llm.decoder if llm.config.uniform_noise else CAREFUL


def candidates(llm: LLM) -> list[Sequence[Decoder]]:
    """Each run of them goes from careful to bold."""
    if isinstance(own := llm.decoder, EntropyBound):
        return [[replace(own, **{key: each}) for each in values] for key, values in SAMPLER_SETTINGS.items()]
    specs = ANY_MODEL + REVISING.get(own.name, [])
    if not why_unsuited(Speculative, llm.checkpoint, llm.config.block_size):
        specs.append("speculative")
    return [sweep(spec) for spec in specs]


def halves(rows: Sequence[Row], max_loss: float) -> tuple[list[int], list[int]]:
    """The rows to choose on, and those to confirm on. Each half must be able to show the loss."""
    require(
        0 < max_loss < 100, "no prompts can show a loss of that size; give a --max-loss between 0 and 100"
    )
    # A repeated prompt is no new evidence, and must not stand in both halves.
    distinct = list({digest(row.question()): index for index, row in enumerate(rows)}.values())
    fewest = max(FEWEST_PROMPTS, 2 * math.ceil(100 / max_loss))
    require(
        len(distinct) >= fewest,
        f"{len(distinct)} different prompts cannot show a loss of {max_loss:g} points; "
        f"give at least {fewest} (see --limit), or raise --max-loss",
    )
    order = random.Random(0).sample(distinct, len(distinct))  # files are often sorted
    return order[::2], order[1::2]


def agreement(text: str, careful: str) -> float:
    """Whether the marked answers are the same. Without one, the share of words that match."""
    if answer := marked_answer(careful):
        return float(text == careful or same_answer(marked_answer(text), answer))
    return SequenceMatcher(None, text.split(), careful.split(), autojunk=False).ratio()

"""Results as a table, and as one self-contained page."""

import base64
import hashlib
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from redraft.evaluation.chart import lay_out
from redraft.evaluation.comparison import Curve, curves, point, short_spec
from redraft.evaluation.metrics import Outcome, loss_margin
from redraft.evaluation.results import Results, describe_graders
from redraft.evaluation.runs import Run

PAGE = Path(__file__).with_name("page")
ITEMS_SHOWN = 25  # at a time, which keeps the page quick however many it holds


class Metric(NamedTuple):
    heading: str
    show: Callable[[dict[str, Any]], str]
    meaning: str


METRICS = (
    Metric("Right %", "{0[accuracy]:.1f}".format, "The share of the questions that were answered rightly."),
    Metric(
        "95%",
        "{0[interval][0]:.1f}-{0[interval][1]:.1f}".format,
        "Where that share probably lies on many more such questions (Wilson's interval; the chart's bars).",
    ),
    Metric(
        "Cut off",
        "{0[unfinished]}".format,
        "Answers that reached --max-tokens or the end of the context. They are graded as they stand.",
    ),
    Metric(
        "Tokens/forward",
        "{0[tokens_per_forward]:.2f}".format,
        "Tokens of answer for each call of the model, the prompt's calls included. "
        "One token at a time gives about 1, on any machine.",
    ),
    Metric(
        "Tokens/s",
        "{0[tokens_per_second]:,.0f}".format,
        "Tokens of answer for each second of decoding, over the whole batch. It depends on the machine.",
    ),
    Metric(
        "Latency s", "{0[mean_latency]:.2f}".format, "The mean time that one question spent in the batch."
    ),
    Metric(
        "Stagnant %",
        "{0[stagnation_rate]:.1f}".format,
        "The share of forwards in which no token was sure enough, so that one was forced.",
    ),
    Metric("Rollbacks", "{0[rollbacks]}".format, "How often the decoder took back a block or a draft."),
)
HEADINGS = ("Model", "Decoder", *(metric.heading for metric in METRICS))


class Setting(NamedTuple):
    """A run, with the number by which the page refers to it."""

    number: int
    curve: Curve
    run: Run

    @property
    def name(self) -> str:
        return f"{self.curve.setup}, {short_spec(self.run['decoder'])}"


class Cost(NamedTuple):
    """Of a setting, against the slowest."""

    setting: Setting
    by_forwards: float
    by_seconds: float
    change: float  # in points of accuracy
    margin: float
    lost: int
    gained: int


def table(results: Results) -> list[list[str]]:
    """Rows under HEADINGS."""
    return [
        [curve.setup, short_spec(run["decoder"]), *(metric.show(run["metrics"]) for metric in METRICS)]
        for curve in curves(results)
        for run in curve.runs
    ]


def remarks(results: Results) -> list[str]:
    """What a reader must know to trust the table."""
    scores, count = [run["metrics"] for run in results["runs"]], len(results["questions"])
    shots = {run["settings"]["shots"] for run in results["runs"]}
    examples = (
        f", each after {counted(max(shots), 'worked example')}" if len(shots) == 1 and max(shots) else ""
    )
    said = [f"{counted(count, 'question')}{examples}. {describe_graders(results.get('graders', {}))}".strip()]
    if cut := sum(each["unfinished"] for each in scores):
        said.append(
            f"{counted(cut, 'answer')} {'was' if cut == 1 else 'were'} cut off by --max-tokens or the "
            "model's context, which can lower the scores."
        )
    if untimed := sum(count - each["timed"] for each in scores):
        said.append(
            f"The speeds leave out {counted(untimed, 'answer')} from before an interruption, "
            "timed on another machine or version."
        )
    return said


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def page(results: Results) -> str:
    drawn = curves(results)
    pairs = [(curve, run) for curve in drawn for run in curve.runs]
    settings = [Setting(number, curve, run) for number, (curve, run) in enumerate(pairs, 1)]
    slowest = min(settings, key=lambda setting: point(setting.run))
    script = (PAGE / "report.js").read_text(encoding="utf-8")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("report.html").render(
        config=results["exam"],
        remarks=remarks(results),
        metrics=METRICS,
        curves=drawn,
        chart=lay_out(drawn),
        settings=settings,
        slowest=slowest,
        costs=[_cost(setting, slowest) for setting in settings if setting is not slowest],
        items=_items(results["questions"], settings),
        items_shown=ITEMS_SHOWN,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _cost(setting: Setting, slowest: Setting) -> Cost:
    pairs = zip(setting.run["outcomes"], slowest.run["outcomes"], strict=True)
    changes = [100 * (ours["correct"] - theirs["correct"]) for ours, theirs in pairs]
    by_forwards, by_seconds = (
        setting.run["metrics"][key] / base if (base := slowest.run["metrics"][key]) else 1.0
        for key in ("tokens_per_forward", "tokens_per_second")
    )
    change, margin = statistics.fmean(changes), loss_margin(changes)
    return Cost(setting, by_forwards, by_seconds, change, margin, changes.count(-100), changes.count(100))


def _items(questions: list[Any], settings: list[Setting]) -> Iterator[dict[str, Any]]:
    for index, question in enumerate(questions):
        outcomes: list[Outcome] = [setting.run["outcomes"][index] for setting in settings]
        alike = defaultdict(list)  # settings that wrote the same text share one copy of it
        for setting, outcome in zip(settings, outcomes, strict=True):
            alike[outcome["text"], outcome["finish_reason"]].append(setting.number)
        yield {
            "turns": [("", question)] if isinstance(question, str) else list(map(_turn, question)),
            "expected": outcomes[0].get("expected"),
            "verdicts": "".join(str(int(outcome["correct"])) for outcome in outcomes),
            "cut_off": any(outcome["finish_reason"] == "length" for outcome in outcomes),
            "answers": [(numbers, outcomes[numbers[0] - 1]) for numbers in alike.values()],
        }


def _turn(message: dict[str, Any]) -> tuple[str, str]:
    """Its role, and its text as it was written. Tool calls are shown as JSON."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or []]
    return message["role"], "\n".join(filter(None, [text, *calls]))

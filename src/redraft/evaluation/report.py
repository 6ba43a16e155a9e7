"""Results as a table, and as one self-contained page."""

import io
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any

import jinja2

from redraft.decoding import parse_decoder
from redraft.errors import needs_extra
from redraft.evaluation.metrics import aup
from redraft.evaluation.runs import Results

Run = dict[str, Any]
HEADINGS = (
    "Model",
    "Decoder",
    "Right %",
    "95%",
    "Tokens/forward",
    "Tokens/s",
    "Latency s",
    "Stagnant %",
    "Rollbacks",
    "AUP",
)


def curves(results: Results) -> dict[tuple[str, str], list[Run]]:
    """(model, the decoder as it was asked for) -> its runs."""
    grouped = defaultdict(list)
    for run in results["runs"]:
        grouped[" ".join(filter(None, (run["model"], run["quantize"]))), run["curve"] + _cache(run)].append(
            run
        )
    return grouped


def areas(results: Results) -> dict[tuple[str, str], float]:
    best = max(run["metrics"]["accuracy"] for run in results["runs"])
    return {key: aup(map(_point, runs), best) for key, runs in curves(results).items()}


def table(results: Results) -> list[list[str]]:
    """Rows under HEADINGS. A curve's AUP stands in its first row."""
    rows, area = [], areas(results)
    for key, runs in curves(results).items():
        for run in runs:
            scores = run["metrics"]
            rows.append([
                key[0], short_spec(run["decoder"]) + _cache(run), f"{scores['accuracy']:.1f}",
                "{:.1f}-{:.1f}".format(*scores["interval"]), f"{scores['tokens_per_forward']:.2f}",
                f"{scores['tokens_per_second']:,.0f}", f"{scores['mean_latency']:.2f}",
                f"{scores['stagnation_rate']:.1f}", str(scores["rollbacks"]),
                f"{area[key]:.0f}" if run is runs[0] else "",
            ])  # fmt: skip
    return rows


def short_spec(spec: str) -> str:
    """Without the settings that are at their defaults, bar the first."""
    decoder = parse_decoder(spec)
    named = zip(fields(decoder), str(decoder).partition(":")[2].split(","), strict=True)
    kept = [
        text
        for n, (field, text) in enumerate(named)
        if not n or getattr(decoder, field.name) != field.default
    ]
    return f"{decoder.name}:{','.join(kept)}"


def page(results: Results) -> str:
    template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True
    )
    machines = sorted(
        {f"{run['hardware']}; {run['versions']}; batches of {run['max_batch']}" for run in results["runs"]}
    )
    return template.render(
        results, headings=HEADINGS, rows=table(results), chart=chart(results), machines=machines
    )


def chart(results: Results) -> str:
    """Accuracy against tokens per forward, as SVG."""
    with needs_extra("eval"):
        from matplotlib import rc_context
        from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "redraft"}):
        figure = Figure((8, 5.5), layout="constrained")
        axes = figure.subplots()
        for number, (key, runs) in enumerate(curves(results).items()):
            runs = sorted(runs, key=_point)
            speed, accuracy = zip(*map(_point, runs), strict=True)
            spread = [
                [abs(run["metrics"]["interval"][side] - _point(run)[1]) for run in runs] for side in (0, 1)
            ]
            marker = "os^D"[number // 10 % 4]  # the colours repeat after ten
            axes.errorbar(
                speed, accuracy, spread, marker=marker, markersize=4, elinewidth=0.7, label=", ".join(key)
            )
        axes.set(xlabel="tokens per forward", ylabel="right, %", xlim=(0, None))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", fontsize="small", frameon=False)
        drawing = io.StringIO()
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + drawing.getvalue().partition("<svg")[2]


def _point(run: Run) -> tuple[float, float]:
    return run["metrics"]["tokens_per_forward"], run["metrics"]["accuracy"]


def _cache(run: Run) -> str:
    return f" (cache {cache})" if (cache := run["options"]["cache"]) else ""

"""Prints the tables of docs/results.md, and draws its curve."""

import json
import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from redraft.decoding import parse_decoder
from redraft.evaluation.comparison import curves, point
from redraft.evaluation.metrics import margin_of
from redraft.evaluation.report import page
from redraft.evaluation.results import read_results
from redraft.utils.files import write_text

RESULTS = Path("runs/papers/results")
# row -> (results, the decoder that it shows)
DMAX = {
    "Base": ("base", "threshold:threshold=0.95"),
    "Hierarchical": ("base", "hierarchical"),
    "dParallel": ("dparallel", "entropy"),
    "Uniform": ("uniform", "spd"),
    "DMax": ("dmax", "spd"),
    "DMax with redraft": ("redraft", "redraft"),
    "Retrained for redraft": ("retrained", "redraft"),
    "Self-distillation alone": ("masked", "threshold:threshold=0.95"),
    "Autoregressive": ("autoregressive", "vanilla"),
}
PARTS = {
    "Base": ("base", "threshold:"),
    "Base + SPD": ("base", "spd:"),
    "OPUT": ("dmax-parts", "spd:prefix=false,hybrid=false"),
    "OPUT + prefix": ("dmax-parts", "spd:hybrid=false"),
    "OPUT + hybrid": ("dmax-parts", "spd:prefix=false"),
    "OPUT + both": ("dmax", "spd:"),
}
EXITS = {
    "Consistency only": ("dmax-parts", "spd:accept=none"),
    "Confidence only": ("dmax-parts", "spd:consistency=false"),
    "Both": ("dmax", "spd"),
}
RDD = {
    "Vanilla": ("vanilla", "vanilla"),
    "Saber": ("saber", "saber"),
    "dLLM-Cache": ("features", "vanilla"),
    "Fast-dLLM": ("rdd", "factor"),
    "RDD's rule, no rollback": ("rdd", "rdd:rollbacks=0"),
    "RDD": ("rdd", "rdd"),
    "RDD*": ("rdd", "rdd:factor=4,recovery_factor=1"),
    "redraft": ("rdd-redraft", "redraft"),
    "redraft at 0.4": ("rdd-redraft", "redraft:threshold=0.4"),
}


def results(name):
    return read_results(RESULTS / f"{name}.json")


def run_of(name, spec):
    return next(run for run in results(name)["runs"] if parse_decoder(run["decoder"]) == parse_decoder(spec))


def right(run):
    return "{:.1f} ({:.1f}-{:.1f})".format(run["metrics"]["accuracy"], *run["metrics"]["interval"])


def both(run):
    return f"{run['metrics']['tokens_per_forward']:.2f} / {right(run)}"


def mean_and_margin(values, digits=1):
    return f"{statistics.fmean(values):.{digits}f} ± {margin_of(values):.{digits}f}"


def gain(run, other):
    """In points, question by question."""
    pairs = zip(run["outcomes"], other["outcomes"], strict=True)
    return mean_and_margin([100 * (ours["correct"] - theirs["correct"]) for ours, theirs in pairs])


def show(title, rows):
    print(f"\n{title}", *("| " + " | ".join(map(str, row)) + " |" for row in rows), sep="\n")


def draw(drawn, path):
    """Accuracy against tokens per forward, as a figure that stands alone."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "redraft"}):
        figure = Figure((8, 5.5), layout="constrained")
        axes = figure.subplots()
        for curve in drawn:
            runs = sorted(curve.runs, key=point)
            speed, accuracy = zip(*map(point, runs), strict=True)
            spread = [
                [abs(run["metrics"]["interval"][side] - point(run)[1]) for run in runs] for side in (0, 1)
            ]
            label = f"{runs[0]['model']}, {curve.spec}"
            axes.errorbar(speed, accuracy, spread, marker="o", markersize=4, elinewidth=0.7, label=label)
        axes.set(xlabel="tokens per forward", ylabel="right, %", xlim=(0, None))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", fontsize="small", frameon=False)
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def dmax_tables():
    shown = {row: run_of(*where) for row, where in DMAX.items()}
    runs = [
        run | {"model": row, "curve": run["curve"].partition(":")[0]}
        for row, (name, _) in DMAX.items()
        for run in results(name)["runs"]
        if run["curve"] == shown[row]["curve"]
    ]
    together = results("base") | {"runs": runs}
    area = {curve.runs[0]["model"]: curve.area for curve in curves(together)}
    draw(curves(together), RESULTS / "curve.svg")
    write_text(RESULTS / "report.html", page(together))

    show(
        "DMax 1: tokens per forward / right, tokens/s, AUP",
        (
            (row, both(run), f"{run['metrics']['tokens_per_second']:,.0f}", f"{area[row]:.0f}")
            for row, run in shown.items()
        ),
    )
    careful = run_of("dmax", "spd:threshold=0.95")
    show(
        "DMax 2: base, DMax at 0.95, gain",
        [(both(shown["Base"]), both(careful), gain(careful, shown["Base"]))],
    )
    show(
        "DMax 3: at thresholds 0.95, 0.5 and 0",
        (
            (row, *(both(run_of(name, f"{spec},threshold={at}")) for at in (0.95, 0.5, 0)))
            for row, (name, spec) in PARTS.items()
        ),
    )
    show("DMax 4", ((row, both(run_of(*where))) for row, where in EXITS.items()))
    show("Self-distillation alone", ((run["decoder"], both(run)) for run in results("masked")["runs"]))


def rdd_tables():
    def row_of(name, run, baseline):
        scores = run["metrics"]
        counts = f"{scores['fallbacks']:,}", f"{scores['forwards']:,}", f"{scores['stagnation_rate']:.1f}"
        return name, right(run), gain(run, baseline), f"{scores['tokens_per_second']:,.0f}", *counts

    columns = "right, gain over {}, tokens/s, fallbacks, forwards, stagnant"
    fast, plain = run_of(*RDD["Fast-dLLM"]), run_of(*RDD["RDD"])
    show(
        "RDD 1 and 2: " + columns.format("Fast-dLLM"),
        (row_of(row, run_of(*where), fast) for row, where in RDD.items()),
    )
    ablations = [run_of("rdd", "rdd:rollbacks=0"), *results("rdd-parts")["runs"]]
    show("Ablations: " + columns.format("RDD"), (row_of(run["decoder"], run, plain) for run in ablations))
    show(
        "Prefix swap: first 64, the rest, mean confidence, share below 0.7, answers",
        (
            (
                each["first"],
                each["rest"],
                mean_and_margin(each["confidence"], 4),
                mean_and_margin([100 * share for share in each["below"]], 2),
                len(each["below"]),
            )
            for each in json.loads((RESULTS / "swap.json").read_text())["swapped"]
        ),
    )


if __name__ == "__main__":
    dmax_tables()
    rdd_tables()

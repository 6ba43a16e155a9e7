"""Chooses each method's setting on the validation set, then prints its figures on the test set.

measure.py [TASK ...]
"""

import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from redraft.evaluation.metrics import margin_of, total_of
from redraft.evaluation.runs import read_results

SEEDS = (1, 2, 3)
SPD = ["spd:threshold=0.9/0.7/0.5/0"]
REDRAFT = [
    "redraft:threshold=0.9/0.7,keep=0.9",
    "redraft:threshold=0.7/0.5/0",
    "redraft:threshold=0.5,window=3",
]
# The first is the baseline. (name, model, decoders)
METHODS = [
    ("OPUT, `spd`", "longer", SPD),
    ("OPUT, `redraft`", "longer", REDRAFT),
    ("Retrained, `spd`", "redraft", ["spd:threshold=0.9/0.5"]),
    ("Retrained, `redraft`", "redraft", REDRAFT),
]


def outcomes(task, split, model, decoders):
    """Each decoder's outcomes, as a list for each seed."""
    folder, found = Path("runs/beyond", task), defaultdict(list)
    for seed in SEEDS:
        path = folder / "results" / f"{split}-{model}-{seed}-{decoders[0].partition(':')[0]}.json"
        if not path.exists():
            command = f"-m redraft eval --model {folder}/{model}-{seed} --data {folder}/{split}.jsonl"
            command += f" --max-tokens 320 --no-prefix-cache --run-code --output {path}"
            chosen = [f"--decoder={each}" for each in decoders]
            subprocess.run([sys.executable, *command.split(), *chosen], check=True, stdout=subprocess.DEVNULL)
        for run in read_results(path)["runs"]:
            found[run["decoder"]].append(run["outcomes"])
    return found


def pooled(seeds, key):
    return sum(total_of(seed, key) for seed in seeds)


def speed(seeds):
    return pooled(seeds, "tokens") / pooled(seeds, "forwards")


def right(seeds):
    return 100 * pooled(seeds, "correct") / sum(map(len, seeds))


def with_each_seed(figure, seeds):
    return f"{figure(seeds):.1f} ({', '.join(f'{figure([seed]):.1f}' for seed in seeds)})"


def fastest(tried, accuracy):
    """Within a point of `accuracy`, or of the best that the method reaches."""
    least = min(accuracy, max(right(seeds) for seeds in tried.values())) - 1
    passed = [decoder for decoder, seeds in tried.items() if right(seeds) >= least]
    return max(passed, key=lambda decoder: speed(tried[decoder]))


def report(task):
    print(f"\n{task}: setting, tokens per forward, its ratio, right, gain, positions a forward")
    wanted, baseline = 100, None
    for name, model, decoders in METHODS:
        tried = outcomes(task, "validation", model, decoders)
        decoder = fastest(tried, wanted)
        seeds = outcomes(task, "test", model, [decoder])[decoder]
        if not baseline:
            wanted, baseline = right(tried[decoder]), seeds
        gains = [  # of each question, over the seeds
            100 * (total_of(ours, "correct") - total_of(theirs, "correct")) / len(SEEDS)
            for ours, theirs in zip(zip(*seeds, strict=True), zip(*baseline, strict=True), strict=True)
        ]
        cells = [
            name,
            decoder,
            with_each_seed(speed, seeds),
            f"{speed(seeds) / speed(baseline):.2f}",
            with_each_seed(right, seeds),
            f"{statistics.fmean(gains):+.1f} ± {margin_of(gains):.1f}",
            f"{pooled(seeds, 'positions_fed') / pooled(seeds, 'forwards'):.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    for task in sys.argv[1:] or ("words", "functions"):
        report(task)

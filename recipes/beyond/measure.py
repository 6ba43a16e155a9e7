"""Chooses each method's setting on the validation set, then prints its figures on the test set.

measure.py [TASK ...]
"""

import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from redraft import LLM
from redraft.data.rows import read_rows
from redraft.evaluation.comparison import short_spec
from redraft.evaluation.metrics import margin_of, total_of
from redraft.evaluation.results import read_results

SEEDS = (1, 2, 3)
SPD = ["spd:threshold=0.9/0.7/0.5/0"]
REDRAFT = [
    "redraft:threshold=0.9/0.7,keep=0.9",
    "redraft:threshold=0.7/0.5/0",
    "redraft:threshold=0.5,window=3",
]
# The first is the baseline. (name, model, decoders)
METHODS = [
    ("OPUT", "longer", SPD),
    ("OPUT", "longer", REDRAFT),
    ("Retrained", "redraft", ["spd:threshold=0.9/0.5"]),
    ("Retrained", "redraft", REDRAFT),
]


# The next slower setting than the chosen one, which on the test set lost just over a point.
MORE_CAREFUL = {"words": "redraft", "functions": "redraft:threshold=0.7,keep=0.9"}


def outcomes(task, split, model, decoders, label=None):
    """Each decoder's outcomes, as a list for each seed."""
    folder, found = Path("runs/beyond", task), defaultdict(list)
    for seed in SEEDS:
        path = folder / "results" / f"{split}-{model}-{seed}-{label or decoders[0].partition(':')[0]}.json"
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


def tokens_per_second(task, model, decoder):
    """One request at a time, with the first seed's model."""
    llm = LLM(f"runs/beyond/{task}/{model}-1", max_batch=1, prefix_cache=False)
    chats = [row.question() for row in read_rows(f"runs/beyond/{task}/test.jsonl")[:110]]
    llm.chat(chats[100:], decoder=decoder, max_tokens=320)
    results = llm.chat(chats[:100], decoder=decoder, max_tokens=320)
    return sum(len(each.token_ids) for each in results) / sum(each.seconds for each in results)


def cost_on_llada2_mini(seeds):
    """GB read and GFLOP for each token, if each 32 positions touch 84 of 256 experts independently."""
    positions = pooled(seeds, "positions_fed") / pooled(seeds, "forwards")
    experts = 256 * (1 - (1 - 84 / 256) ** (positions / 32))
    return f"{(1.25 + 19 * 0.0063 * experts) / speed(seeds):.2f}", f"{2.2 * positions / speed(seeds):.1f}"


def show(task, name, model, decoder, seeds, baseline):
    gains = [  # of each question, over the seeds
        100 * (total_of(ours, "correct") - total_of(theirs, "correct")) / len(SEEDS)
        for ours, theirs in zip(zip(*seeds, strict=True), zip(*baseline, strict=True), strict=True)
    ]
    cells = [
        name,
        short_spec(decoder),
        with_each_seed(speed, seeds),
        f"{speed(seeds) / speed(baseline):.2f}",
        with_each_seed(right, seeds),
        f"{statistics.fmean(gains):+.1f} ± {margin_of(gains):.1f}",
        f"{tokens_per_second(task, model, decoder):,.0f}",
        *cost_on_llada2_mini(seeds),
    ]
    print("|", " | ".join(cells), "|", flush=True)


def report(task):
    print(f"\n{task}: model, decoder, tokens per forward, its ratio, right, gain, tokens/s, GB, GFLOP")
    wanted, baseline = 100, None
    for name, model, decoders in METHODS:
        tried = outcomes(task, "validation", model, decoders)
        decoder = fastest(tried, wanted)
        seeds = outcomes(task, "test", model, [decoder])[decoder]
        if not baseline:
            wanted, baseline = right(tried[decoder]), seeds
        show(task, name, model, decoder, seeds, baseline)
    [(decoder, seeds)] = outcomes(task, "test", model, [MORE_CAREFUL[task]], "careful").items()
    show(task, name, model, decoder, seeds, baseline)


if __name__ == "__main__":
    for task in sys.argv[1:] or ("words", "functions"):
        report(task)

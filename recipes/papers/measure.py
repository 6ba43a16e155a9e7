"""Runs each evaluation that the tables need, or only those named: measure.py [NAME ...]"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from redraft import LLM
from redraft.evaluation.results import read_results
from redraft.utils.files import write_json

RUN = Path("runs/papers")
RESULTS = RUN / "results"
CURVE = "threshold:threshold=0.95/0.9/0.8/0.7/0.5/0"
THREE = "threshold=0.95/0.5/0"
OPUT = f"--model {RUN}/oput"
FULL = f"--model {RUN}/bidirectional --dtype bfloat16"
# name -> (flags, decoders)
EVALUATIONS = {
    "base": ("--model tiny-base", [CURVE, f"spd:{THREE}", "hierarchical:threshold=0.95/0.8/0.5"]),
    "dmax": (OPUT, ["spd:threshold=0.95/0.8/0.5/0"]),
    "dmax-parts": (
        OPUT,
        [
            *(f"spd:{THREE},{off}" for off in ("prefix=false,hybrid=false", "hybrid=false", "prefix=false")),
            "spd:accept=none",
            "spd:consistency=false",
        ],
    ),
    "redraft": (OPUT, ["redraft:threshold=0.95/0.8/0.5/0", "redraft:threshold=0,window=3"]),
    "retrained": ("--model tiny", ["redraft:threshold=0.95/0.8/0.5/0", "spd"]),
    "uniform": (f"--model {RUN}/uniform", [f"spd:{THREE}"]),
    "masked": (f"--model {RUN}/masked", [CURVE, "spd"]),
    "dparallel": (f"--model {RUN}/dparallel", ["entropy:threshold=0.05/0.2/0.5/1"]),
    "autoregressive": (f"--model {RUN}/autoregressive", ["vanilla"]),
    "rdd": (FULL, ["factor", "rdd:rollbacks=0/1", "rdd:factor=4,recovery_factor=1"]),
    "rdd-redraft": (FULL, ["redraft:threshold=0.5/0.4"]),
    "rdd-parts": (
        FULL,
        ["rdd:rollbacks=2", "rdd:random=true", "rdd:sensitivity=4"]
        + [f"rdd:factor={factor},recovery_factor={factor / 2.5}" for factor in (2.5, 6)],
    ),
    "vanilla": (f"{FULL} --cache none", ["vanilla"]),
    "saber": (FULL, ["saber"]),
    "features": (f"{FULL} --cache features", ["vanilla"]),
}
PREFIX_TOKENS = 64


def evaluate(name):
    flags, decoders = EVALUATIONS[name]
    command = f"-m redraft eval --max-tokens 256 --no-prefix-cache --output {RESULTS}/{name}.json {flags}"
    subprocess.run(
        [sys.executable, *command.split(), *(f"--decoder={each}" for each in decoders)], check=True
    )


def swap_prefixes():
    """The first 64 tokens of one method's answers, continued by each method."""
    llm, results = LLM(RUN / "bidirectional", dtype="bfloat16"), read_results(RESULTS / "rdd.json")
    methods = {"Fast-dLLM": results["runs"][0], "RDD": results["runs"][2]}
    prompts = [
        llm.tokenizer.encode_chat([{"role": "user", "content": each}]) for each in results["questions"]
    ]
    answers = {
        name: [llm.tokenizer.encode_reply(each["text"]) for each in run["outcomes"]]
        for name, run in methods.items()
    }
    long_enough = [
        n for n in range(len(prompts)) if all(len(each[n]) > PREFIX_TOKENS for each in answers.values())
    ]
    swapped = []
    for first, own in answers.items():
        for rest, run in methods.items():
            begun = [prompts[n] + own[n][:PREFIX_TOKENS] for n in long_enough]
            continued = llm.generate(begun, decoder=run["decoder"], max_tokens=256 - PREFIX_TOKENS)
            confidence = [np.exp(result.logprobs or [0]) for result in continued]
            means, doubts = [each.mean() for each in confidence], [(each < 0.7).mean() for each in confidence]
            swapped.append({"first": first, "rest": rest, "confidence": means, "below": doubts})
    write_json(RESULTS / "swap.json", {"swapped": swapped})


if __name__ == "__main__":
    for name in sys.argv[1:] or [*EVALUATIONS, "swap"]:
        if not (RESULTS / f"{name}.json").exists():
            swap_prefixes() if name == "swap" else evaluate(name)

"""Times every feature through the library, the command line and HTTP, and prints Markdown tables.

The parts are start, decoders, caches, precisions, sizes, families and files; and peers, if any is named.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import peers
import serving

from redraft import LLM
from redraft.decoding import DECODERS
from redraft.engine.suitability import why_unsuited
from redraft.evaluation.word_problems import problems

rng = np.random.default_rng(8)


def show(*cells):
    print("|", " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|")
    sys.stdout.flush()


def table(title, *headings):
    print(f"\n{title}\n")
    show(*headings)
    print("|---" * len(headings) + "|")


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def flags(settings):
    words = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        words += [f"--{'' if value else 'no-'}{name}"] if isinstance(value, bool) else [f"--{name}={value}"]
    return words


def command(*arguments):
    """A whole process's seconds and peak memory in GB. A small parent starts it, as a peak is inherited."""
    measure = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)"
    )
    program = [sys.executable, "-c", measure, sys.executable, "-m", "redraft", *arguments]
    finished = subprocess.run(program, capture_output=True, text=True)
    assert not finished.returncode, finished.stderr
    return tuple(map(float, finished.stdout.split()))


def rows_file(rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "in.jsonl"


def random_prompts(count, length):
    return rng.integers(4, 128, (count, length)).tolist()


def dense():
    """On disk, so that loading reads files as it does for a user, and so that the peers can read it."""
    if not Path("llada-small").exists():
        peers.write_checkpoint(Path("llada-small"))
        os.sync()
    return "llada-small"


def through_each_interface(settings, cases, clients=64):
    """Each case is (its name, prompts, options). The library and the server are warm; the command is not."""
    settings |= {"prefix_cache": False, "max_batch": clients}

    def over_http(prompts, options):
        async def ask(client, prompt):
            body = json.dumps({"prompt": prompt} | options).encode()
            status, content = await client.call("POST /v1/completions", body)
            assert status == 200, content

        asyncio.run(serving.share_out(port, clients, prompts, ask))

    llm = LLM(**settings)
    rule = "entropy_bound" if llm.config.uniform_noise else "vanilla"
    warm_up = {"max_tokens": 64, "decoder": f"{rule}:steps=2"}
    llm.generate(random_prompts(1, 40), **warm_up)
    library = [timed(llm.generate, prompts, **options) for _, prompts, options in cases]
    del llm
    with serving.server(*flags(settings)) as port:
        over_http(random_prompts(1, 40), warm_up)
        served = [timed(over_http, prompts, options)[1] for _, prompts, options in cases]
    for (name, prompts, options), (results, seconds), http in zip(cases, library, served, strict=True):
        files = ["--input", rows_file({"prompt": each} for each in prompts), "--output", "out.jsonl"]
        process = command("generate", "--raw", "--overwrite", *files, *flags(settings | options))
        tokens = sum(len(result.token_ids) for result in results)
        show(name, f"{tokens / seconds:,.0f}", seconds, http, *process)


INTERFACES = "Library, tokens/s", "Library, s", "HTTP, s", "Command, s", "Its peak, GB"
STEADY = {"max_tokens": 128, "decoder": "vanilla:steps=8", "ignore_eos": True}


def start():
    table("Start-up", "", "Seconds", "Peak, GB")
    question = next(problems("validation", 8)).question
    one_token = ["--max-tokens=1", "--decoder=vanilla:steps=1", "Hello"]
    for name, arguments, repeats in [
        ("`--help`", ["--help"], 5),
        ("`generate` with `tiny`, one problem", ["generate", "--model=tiny", question], 3),
        ("`generate` with the default model, one token", ["generate", "--max-tokens=1", "Hello"], 3),
        ("Loading `llada-small`", ["generate", "--model", dense(), *one_token], 3),
        ("The same in `int8`", ["generate", "--model", "llada-small", "--quantize=int8", *one_token], 3),
    ]:
        show(name, *map(statistics.median, zip(*(command(*arguments) for _ in range(repeats)), strict=True)))
    began = time.perf_counter()
    with serving.server("--model=tiny"):
        show("`serve`, until it listens", time.perf_counter() - began, "")


def decoders():
    table("Decoders: `tiny`, 16 problems, one at a time", "", *INTERFACES)
    tiny = LLM("tiny").checkpoint
    encode = tiny.tokenizer.encode_chat
    prompts = [encode(chat) for chat in serving.conversations(16, seed=8)]
    names = [name for name, decoder in DECODERS.items() if not why_unsuited(decoder, tiny, 32)]
    cases = [(f"`{name}`", prompts, {"decoder": name, "max_tokens": 256}) for name in names]
    through_each_interface({"model": "tiny"}, cases, clients=1)


def caches():
    table("Caches: `llada-small`", "", *INTERFACES)
    prompts = random_prompts(1, 128)
    cases = [
        (f"`{name}`", prompts, STEADY | {"cache": name}) for name in ("none", "prefix", "dual", "features")
    ]
    through_each_interface({"model": dense()}, cases)


def precisions():
    table("Precisions: `llada-small`", "", *INTERFACES)
    for key, value in [
        ("dtype", "float32"), ("dtype", "float16"), ("dtype", "bfloat16"), ("quantize", "int8"),
        ("quantize", "int4"), ("quantize", "fp8"), ("tensor_parallel", 2),
    ]:  # fmt: skip
        case = f"`{key}={value}`", random_prompts(1, 128), STEADY
        try:
            through_each_interface({"model": dense(), key: value}, [case])
        except ValueError as refusal:
            print(f"{case[0]} skipped: {refusal}", file=sys.stderr)


def sizes():
    table("Sizes: `llada2-mini-3`, 2 steps a block", "Prompt, output, batch", *INTERFACES)
    options = {"decoder": "vanilla:steps=2", "ignore_eos": True}
    cases = [
        (f"{prompt:,}, {output:,}, {batch}", random_prompts(batch, prompt), options | {"max_tokens": output})
        for prompt, output, batch in [
            (16, 48, 1), (2000, 48, 1), (8000, 64, 1), (16, 496, 1), (16, 2048, 1), (16, 16, 8), (16, 16, 64),
        ]
    ]  # fmt: skip
    through_each_interface({"model": "random:llada2-mini-3"}, cases)


def families():
    """The tests' checkpoints are so small that what surrounds the model shows."""
    table("Families", "", *INTERFACES)
    golden, options = Path(__file__).parents[1] / "tests" / "golden", {"max_tokens": 128, "ignore_eos": True}
    for model, count, decoders in [
        ("random:diffusiongemma-small", 1, ["entropy_bound:steps=2"]),
        (golden / "diffusion_gemma", 16, ["entropy_bound:steps=8"]),
        (golden / "nemotron", 16, ["autoregressive", "threshold", "speculative"]),
        (golden / "fast_dllm_v2", 16, ["threshold", "rdd"]),
    ]:
        prompts, name = random_prompts(count, 64), Path(model).name
        cases = [(f"`{name}`, `{each}`", prompts, options | {"decoder": each}) for each in decoders]
        through_each_interface({"model": str(model)}, cases)


def files():
    """Short rows get one forward each, so that what surrounds the model shows."""
    table("Files: seconds / peak GB", "", "100 problems", "100 short rows", "100,000 short rows")
    real = [{"prompt": p.question, "response": p.solution} for p in islice(problems("validation", 9), 100)]
    short = [{"prompt": f"{n} + 1", "response": str(n + 1)} for n in range(100_000)]
    brief = ["--max-tokens=4", "--block-size=4", "--decoder=vanilla:steps=1"]
    for name, source, rest in [
        ("generate", "--input", ["--overwrite", "--model=tiny"]),
        ("distill", "--prompts", ["--overwrite", "--model=tiny-base"]),
        ("eval", "--data", ["--overwrite", "--model=tiny"]),
        ("train", "--data", ["--model=tiny-base", "--steps=20"]),
    ]:
        cells = []
        for number, rows in enumerate([real, short[:100], short]):
            cut = [] if name == "train" else brief if number else ["--max-tokens=256"]
            seconds, peak = command(name, source, rows_file(rows), f"--output={name}-{number}", *rest, *cut)
            cells.append(f"{seconds:.1f} / {peak:.2f}")
        show(f"`{name}`", *cells)


def beside_peers(args):
    table("Peers: `llada-small`, prompt 128, output 128, 32 steps", "", "Seconds", "Redraft's speed-up")
    folder, ours = Path(dense()), {}
    for mode in (None, "int8"):
        llm = LLM(folder, quantize=mode)
        runs = [timed(llm.generate, random_prompts(1, 128), **STEADY)[1] for _ in range(4)]
        ours[mode or "bfloat16"] = statistics.median(runs[1:])
        show(f"Redraft, {mode or 'bfloat16'}", ours[mode or "bfloat16"], "")
    del llm
    for name, seconds in peers.times(folder, args):
        show(name, seconds, ", ".join(f"{seconds / own:.1f}x in {mode}" for mode, own in ours.items()))


PARTS = {part.__name__: part for part in (start, decoders, caches, precisions, sizes, families, files)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--fast-dllm", type=os.path.abspath, help="A clone of NVlabs/Fast-dLLM.")
    parser.add_argument("--llama-cpp", type=os.path.abspath, help="The folder of llama-diffusion-cli.")
    parser.add_argument("--peer-python", type=os.path.abspath, help="One with Fast-dLLM's needs and gguf.")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*PARTS, "peers"}:
        parser.error(f"unknown part {unknown.pop()}")
    print(*LLM("tiny").machine.values(), sep="; ")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in filter(PARTS.get, args.parts or PARTS):
            PARTS[name]()
        if args.fast_dllm or args.llama_cpp:
            beside_peers(args)

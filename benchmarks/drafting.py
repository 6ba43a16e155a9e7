"""The default model on Spec-Bench's prompts, with and without drafting, beside transformers and llama.cpp.

All engines take turns at each prompt, with the same threads. A prompt whose plain answer loops is left out.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import drafting_peers as peers
import numpy as np
from spec_bench import read_prompts

from redraft import DEFAULT_MODEL, LLM
from redraft.cli.progress import print_table
from redraft.decoding.copying import loop_start
from redraft.kernels.cpu import matmul

DECODERS = {
    "autoregressive": "autoregressive",
    "copying": "speculative:passes=0",
    "speculative": "speculative",
}
LLAMA_DRAFTING = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"


def engines(llm, args, held):
    found = {f"Redraft, {name}": partial(peers.redraft, llm, DECODERS[name]) for name in args.decoders}
    if args.transformers:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(llm.checkpoint.folder, dtype=llm.dtype)
        found["transformers"] = partial(peers.transformers, model, {})
        found["transformers, prompt lookup"] = partial(
            peers.transformers, model, {"prompt_lookup_num_tokens": 10}
        )
    if args.llama_cpp:
        for name, flags in (("llama.cpp", ""), ("llama.cpp, drafting", args.llama_drafting)):
            flags = f"{args.llama_flags} {flags}".split()
            found[name] = held.enter_context(peers.llama_server(args.llama_cpp, args.gguf, *flags))
    return found


def one_at_a_time(llm, prompts, args):
    timed, loops = defaultdict(lambda: defaultdict(list)), 0
    with ExitStack() as held:
        contenders = engines(llm, args, held)
        for answer in contenders.values():
            answer(prompts[0][1], 24)
        for kind, prompt in prompts:
            for number, (name, answer) in enumerate(contenders.items()):
                result = answer(prompt, args.max_tokens)
                if not number and loop_start(np.array(result.tokens)) < len(result.tokens):
                    loops += 1
                    break
                timed[name][kind].append(result)
    print(f"\n{len(prompts)} prompts, of which {loops} looped and are left out")
    for title, measure in MEASURES.items():
        kinds = list(next(iter(timed.values())))
        rows = [
            [
                name,
                *(measure(by_kind[kind]) for kind in kinds),
                measure([each for own in by_kind.values() for each in own]),
            ]
            for name, by_kind in timed.items()
        ]
        print()
        print_table([title, *kinds, "all"], rows, 1)


def total(results, field):
    return sum(len(each.tokens) if field == "tokens" else getattr(each, field) for each in results)


MEASURES = {
    "tokens per forward": lambda results: f"{total(results, 'tokens') / total(results, 'forwards'):.2f}",
    "tokens/s after the first": lambda results: (
        f"{(total(results, 'tokens') - len(results)) / total(results, 'decoding_seconds'):.1f}"
    ),
    "ms to the first token": lambda results: (
        f"{1000 * statistics.fmean(each.first_token_seconds for each in results):.0f}"
    ),
}


def batched(llm, prompts, size, args):
    """Short prompts only, read beforehand, so that the time is decoding's. The median of the repeats."""
    short = [prompt for kind, prompt in prompts if kind in ("chat", "questions", "maths")]
    chosen, runs = [short[index * len(short) // size] for index in range(size)], defaultdict(list)
    llm.generate(chosen, max_tokens=1)
    for name in args.decoders * args.repeats:
        options = {"max_tokens": args.max_tokens, "decoder": DECODERS[name], "ignore_eos": True}
        with timing_products() as products:
            start = time.perf_counter()
            tokens = sum(len(each.token_ids) for each in llm.generate(chosen, **options))
            seconds = time.perf_counter() - start
        runs[name].append((tokens / seconds, sum(products) / seconds))
    for name, own in runs.items():
        speed, share = np.median(own, axis=0)
        print(
            f"batch {size}, {name}: {speed:.0f} tokens/s, with {share:.0%} of the time in the CPU's products"
        )


@contextmanager
def timing_products():
    product, seconds = matmul.product, []

    def timed(*operands):
        start = time.perf_counter()
        output = product(*operands)
        seconds.append(time.perf_counter() - start)
        return output

    with patch.object(matmul, "product", timed):
        yield seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--decoders", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--per-kind", type=int, help="a sample of this many prompts of each kind")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--llama-cpp", help="the folder that holds llama-server, built for this machine")
    parser.add_argument("--gguf", help="the same model at the same precision, for llama.cpp")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--llama-drafting", default=LLAMA_DRAFTING)
    parser.add_argument(
        "--batch", type=int, nargs="+", help="time these batch sizes instead, in Redraft alone"
    )
    parser.add_argument("--repeats", type=int, default=7, help="of each batch")
    args = parser.parse_args()

    llm = LLM(args.model, drafter=args.drafter, quantize=args.quantize)
    print(*llm.machine.values(), args.quantize or llm.dtype, sep="; ")
    prompts = read_prompts(args.questions, llm.tokenizer, args.per_kind)
    for size in args.batch or ():
        batched(llm, prompts, size, args)
    if not args.batch:
        one_at_a_time(llm, prompts, args)

"""Accuracy and tokens per forward on generated problems: score.py MODEL DECODER [DECODER ...]"""

import argparse
import time
from itertools import islice

from redraft import LLM
from redraft.evaluation.word_problems import final_answer, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("decoders", nargs="+")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--quantize")
    args = parser.parse_args()

    llm = LLM(args.model, prefix_cache=False, quantize=args.quantize)
    unseen = list(islice(problems(args.split), args.count))
    chats = [[{"role": "user", "content": problem.question}] for problem in unseen]
    for decoder in args.decoders:
        start = time.perf_counter()
        results = llm.chat(chats, decoder=decoder, max_tokens=320)
        right = sum(
            final_answer(r.text) == problem.answer for r, problem in zip(results, unseen, strict=True)
        )
        tokens, forwards = sum(len(r.token_ids) for r in results), sum(r.forwards for r in results)
        print(
            f"{args.model} {decoder}: {100 * right / len(unseen):.1f}% right, "
            f"{tokens / forwards:.2f} tokens per forward ({tokens} / {forwards}), "
            f"{tokens / (time.perf_counter() - start):,.0f} tokens/s",
            flush=True,
        )


if __name__ == "__main__":
    main()

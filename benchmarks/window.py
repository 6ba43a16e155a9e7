"""Times `redraft` beside `spd` on the embedded model, alone and in batches.

python benchmarks/window.py [--batches 1 8 64] [--rounds 7]
"""

import argparse
import time
from itertools import islice
from statistics import median

from redraft import LLM
from redraft.evaluation.word_problems import problems

DECODERS = ("spd", "redraft", "redraft:adaptive=true")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--problems", type=int, default=128)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter
    chats = [
        [{"role": "user", "content": each.question}] for each in islice(problems("test"), flags.problems)
    ]

    print(
        "| Batch | Decoder | Tokens/s | Against spd | Tokens per forward | Positions fed |\n"
        + "|---" * 6
        + "|"
    )
    for batch in flags.batches:
        llm = LLM("tiny", max_batch=batch, prefix_cache=False)
        llm.chat(chats[:batch])
        speeds: dict[str, list[float]] = {decoder: [] for decoder in DECODERS}
        work = {}
        for decoder in DECODERS * flags.rounds:  # in turn, so that a disturbance falls on all alike
            start = clock()
            results = llm.chat(chats, decoder=decoder)
            tokens = sum(len(result.token_ids) for result in results)
            speeds[decoder].append(tokens / (clock() - start))
            forwards, fed = (
                sum(each.forwards for each in results),
                sum(each.positions_fed for each in results),
            )
            work[decoder] = f"{tokens / forwards:.1f} | {fed:,}"
        for decoder, own in speeds.items():
            ratio = median(ours / spds for ours, spds in zip(own, speeds["spd"], strict=True))
            print(f"| {batch} | `{decoder}` | {median(own):,.0f} | {ratio:.2f} | {work[decoder]} |")


if __name__ == "__main__":
    main()

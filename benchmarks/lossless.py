"""Checks on Spec-Bench's prompts, in float32, that drafting changes no token. Exits with 1 if it does."""

import argparse
import sys
from collections import Counter

import torch
from spec_bench import read_prompts
from transformers import AutoModelForCausalLM

from redraft import DEFAULT_MODEL, LLM

BATCH = 8
ALWAYS_DRAFTING = "speculative:adaptive=false,rows=5"  # left to itself, it would not draft in such a batch
SAMPLING = {"greedy": {}, "seeded": {"temperature": 0.8, "top_p": 0.95, "seed": 1}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", help="Spec-Bench's question.jsonl")
parser.add_argument("--per-kind", type=int)
parser.add_argument("--max-tokens", type=int, default=256)
args = parser.parse_args()

llm = LLM(DEFAULT_MODEL, dtype="float32")
reference = AutoModelForCausalLM.from_pretrained(llm.checkpoint.folder, dtype=torch.float32)
prompts = [prompt for _, prompt in read_prompts(args.questions, llm.tokenizer, args.per_kind)]
same, tokens, forwards = Counter(), Counter(), Counter()


@torch.inference_mode()
def is_greedy_in_transformers(prompt, answer):
    """If each token is the top one after those before it, greedy decoding writes this answer."""
    logits = reference(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0]
    return logits[:-1].argmax(dim=-1).tolist() == answer


for start in range(0, len(prompts), BATCH):
    batch = prompts[start : start + BATCH]
    for name, sampling in SAMPLING.items():
        options = sampling | {"max_tokens": args.max_tokens}
        expected = [each.token_ids for each in llm.generate(batch, decoder="autoregressive", **options)]
        runs = {
            "batched": llm.generate(batch, decoder=ALWAYS_DRAFTING, **options),
            "alone": [llm.generate([prompt], **options)[0] for prompt in batch],
        }
        for how, results in runs.items():
            same[f"{name}, {how}"] += sum(
                each.token_ids == ids for each, ids in zip(results, expected, strict=True)
            )
            tokens[f"{name}, {how}"] += sum(len(each.token_ids) for each in results)
            forwards[f"{name}, {how}"] += sum(each.forwards for each in results)
        if not sampling:
            same["greedy, transformers"] += sum(map(is_greedy_in_transformers, batch, expected))
    print(start + len(batch), dict(same), file=sys.stderr)

for name, count in same.items():
    drafted = f", at {tokens[name] / forwards[name]:.2f} tokens per forward" if forwards[name] else ""
    print(f"{name}: {count} of {len(prompts)} the same{drafted}")
sys.exit(any(count < len(prompts) for count in same.values()))

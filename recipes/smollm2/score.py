"""Each stage's tokens per forward, and the original model's perplexity of its answers: score.py TEST"""

import math
import sys

import torch
import torch.nn.functional as F

from redraft import LLM
from redraft.data.rows import read_rows
from redraft.evaluation import items

QUESTIONS = 48
STAGES = {
    "converted": [{}],
    "masked": [{"decoder": f"threshold:threshold={each}"} for each in (0.9, 0.5)],
    "oput": [
        {"decoder": "threshold:threshold=0.9"},
        *({"decoder": f"spd:threshold={each}"} for each in (0.5, 0)),
    ],
}


def perplexity(judge, prompts, answers):
    total = 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = judge.logits(prompt + answer)[len(prompt) - 1 : -1]
        total += F.cross_entropy(logits, torch.tensor(answer, dtype=torch.long), reduction="sum").item()
    return math.exp(total / sum(map(len, answers)))


def repeated_share(answers):
    """Of 4-token runs. A text that loops has a low perplexity too."""
    runs = [[tuple(answer[start : start + 4]) for start in range(len(answer) - 3)] for answer in answers]
    return 1 - sum(len(set(each)) for each in runs) / sum(map(len, runs))


def main(test, stages):
    judge = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    asked = [items.gsm8k(row) for row in read_rows(test)[:QUESTIONS]]
    prompts = [judge.tokenizer.encode_chat([{"role": "user", "content": item.question}]) for item in asked]
    for stage in stages or STAGES:
        llm = LLM(f"runs/smollm2/{stage}")
        for options in STAGES[stage]:
            results = llm.generate(prompts, max_tokens=192, **options)
            answers = [result.token_ids for result in results]
            right = sum(item.answered_by(result.text) for item, result in zip(asked, results, strict=True))
            speed = sum(map(len, answers)) / sum(result.forwards for result in results)
            print(
                f"{stage} {options}: {speed:.2f} tokens a forward,",
                f"perplexity {perplexity(judge, prompts, answers):.2f},",
                f"{repeated_share(answers):.0%} repeated, {right} of {QUESTIONS} right\n{results[1].text!r}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

"""Spec-Bench's prompts, from its question.jsonl: the first turn of each, in six kinds."""

import json
from collections import defaultdict
from pathlib import Path

KINDS = {
    "translation": "translation", "summarization": "summaries", "qa": "questions", "math_reasoning": "maths",
    "rag": "retrieval",
}  # fmt: skip


def read_prompts(path, tokenizer, per_kind=None):
    """(kind, token ids). A sample is spread evenly over its kind."""
    by_kind = defaultdict(list)
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        by_kind[KINDS.get(row["category"], "chat")].append(row["turns"][0])
    prompts = []
    for kind, texts in by_kind.items():
        count = min(per_kind or len(texts), len(texts))
        chosen = (texts[(2 * index + 1) * len(texts) // (2 * count)] for index in range(count))
        prompts += [(kind, tokenizer.encode_chat([{"role": "user", "content": text}])) for text in chosen]
    return prompts

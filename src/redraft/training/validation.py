"""Decodes held-out prompts with the checkpoint just written, so that what is measured is what is served."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from redraft.engine.extent import DEFAULT_MAX_TOKENS
from redraft.errors import RedraftError
from redraft.evaluation.answer_column import choose_grader
from redraft.evaluation.items import Item
from redraft.llm import LLM
from redraft.models.config import ModelConfig
from redraft.training.data import Example

BATCH = 32


def decode_and_score(
    folder: Path, config: ModelConfig, examples: Sequence[Example], device: torch.device
) -> dict[str, float]:
    """Loads a second model, and gives its memory back before training goes on."""
    examples = [example for example in examples if example.prompt_length > 1]  # plain text asks nothing
    if not examples:
        return {}
    traits: dict[str, Any] = {key: getattr(config, key) for key in ("attention", "block_size", "grid")}
    with LLM(folder, device=device, max_batch=BATCH, prefix_cache=False, **traits) as llm:
        scores = _score(llm, examples)
    torch.cuda.empty_cache()
    return scores


def _score(llm: LLM, examples: Sequence[Example]) -> dict[str, float]:
    prompts = [example.tokens[: example.prompt_length].tolist() for example in examples]
    longest = max(len(example.tokens) - example.prompt_length for example in examples)
    # Room to run on, except where the canvas's length changes the answer.
    wanted = max(longest, DEFAULT_MAX_TOKENS["full"]) if llm.config.attention == "full" else 2 * longest
    results = llm.generate(
        prompts, max_tokens=min(wanted, llm.config.context - max(map(len, prompts))), seed=0
    )

    replies = [llm.tokenizer.decode(example.tokens[example.prompt_length :].tolist()) for example in examples]
    speed = sum(len(result.token_ids) for result in results) / sum(result.forwards for result in results)
    return {"tokens_per_forward": speed} | accuracy([result.text for result in results], replies)


def accuracy(texts: Sequence[str], replies: Sequence[str]) -> dict[str, float]:
    """As `eval` would grade the texts. Replies that no grader fits, such as long prose, give no figure."""
    try:
        grader = choose_grader(replies)
        items = [Item("", reply, grader.expected(reply), grader) for reply in replies]
    except RedraftError:
        return {}
    return {"accuracy": statistics.fmean(map(Item.answered_by, items, texts))}

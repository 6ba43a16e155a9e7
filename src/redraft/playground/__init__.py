"""The step-by-step view of a decoding: live in the server's page, or saved as one file."""

import json
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any

from redraft.decoding.trace import Step
from redraft.engine.draft import token_texts
from redraft.engine.request import Result
from redraft.evaluation.word_problems import problems
from redraft.models.checkpoint import EMBEDDED, Checkpoint

STATIC = Path(__file__).parent / "static"
GENERAL_EXAMPLES = [
    "A train covers 180 km in 2.5 hours. At that speed, how far does it go in 4 hours? Think step by step.",
    "Write a Python function that merges two sorted lists.",
    "Explain in three sentences why the sky is blue.",
]
RAW_EXAMPLES = [
    "Question: What is 17 * 23?\nAnswer:",
    "def merge_sorted(left, right):\n",
    "The sky is blue because",
]


def frame_of(step: Step, prompt_length: int, limit: int, checkpoint: Checkpoint) -> dict[str, Any]:
    """A step as the viewer takes it. Positions count from the answer's start."""
    start = step.start - prompt_length
    tokens = step.tokens[: limit - start]  # the last block may reach past max_tokens
    return {
        "start": start,
        "texts": token_texts(tokens, checkpoint.tokenizer),
        "confidence": [None if each is None else round(each, 3) for each in step.confidence[: len(tokens)]],
        "ends": [start + at for at, token in enumerate(tokens) if token in checkpoint.stop_ids],
        "revised": [position - prompt_length for position in step.revised],
        "remasked": [position - prompt_length for position in step.remasked],
        "rollback": step.rollback,
    }


def suggestions(checkpoint: Checkpoint) -> dict[str, Any]:
    """Prompts that the model can answer, and two decoders that are safe on it."""
    chat, default = bool(checkpoint.tokenizer.template), checkpoint.default_decoder
    examples = GENERAL_EXAMPLES if chat else RAW_EXAMPLES
    if checkpoint.name in EMBEDDED:
        examples = [problem.question for problem in islice(problems("validation"), 4)]
    other = "vanilla" if checkpoint.config.mask_id is None else "rdd"
    return {"chat": chat, "examples": examples, "decoders": [default, other]}


def trace_page(prompt: str, decoder: str, result: Result, checkpoint: Checkpoint) -> str:
    limit = len(result.token_ids) if result.finish_reason == "length" else checkpoint.config.context
    recording = {
        "format_version": 1,
        "model": checkpoint.name,
        "prompt": prompt,
        "decoder": decoder,
        "frames": [frame_of(step, result.prompt_tokens, limit, checkpoint) for step in result.trace or []],
        "usage": {
            "completion_tokens": len(result.token_ids),
            "forwards": result.forwards,
            "seconds": result.seconds,
        },
    }
    page, style, viewer = (
        (STATIC / name).read_text(encoding="utf-8") for name in ("trace.html", "style.css", "viewer.js")
    )
    # Without a "<", no text can close the element that holds it.
    return Template(page).substitute(
        style=style, viewer=viewer, recording=json.dumps(recording).replace("<", r"\u003c")
    )

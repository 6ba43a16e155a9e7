"""Self-distillation: a model's own careful answers become its training data."""

from typing import Any

from redraft.engine.request import Result
from redraft.rows import Row

DISTILLED_KEY = "redraft_format"
DISTILLED_VERSION = 1


def question_of(row: Row) -> list[Any]:
    """The row's conversation, less any answer that it already has."""
    messages = row.messages()
    answered = messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"
    return messages[:-1] if answered else messages


def distilled_row(row: Row, result: Result) -> dict[str, Any] | None:
    """None for an unfinished answer, which would teach the model to stop in mid-sentence."""
    if result.finish_reason != "stop":
        return None
    messages = [*question_of(row), {"role": "assistant", "content": result.text}]
    return {DISTILLED_KEY: DISTILLED_VERSION, "messages": messages}

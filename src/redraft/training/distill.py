"""Self-distillation: a model's own careful answers become its training data."""

from typing import Any

from redraft.data.rows import Row
from redraft.engine.request import Result

DISTILLED_KEY = "redraft_format"
DISTILLED_VERSION = 1


def distilled_row(row: Row, result: Result) -> dict[str, Any] | None:
    """None for an unfinished or empty answer, which would teach the model to stop too soon."""
    if result.finish_reason != "stop" or not result.text.strip():
        return None
    messages = [*row.question(), {"role": "assistant", "content": result.text}]
    return {DISTILLED_KEY: DISTILLED_VERSION, "messages": messages} | row.template_columns()

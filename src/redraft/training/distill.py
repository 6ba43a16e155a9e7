"""Self-distillation: a model's own careful answers become its training data."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.reply_parser import Reply, ReplyParser
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.tools import parse_tools
from redraft.data.rows import Row
from redraft.engine.request import Result
from redraft.errors import RedraftError

DISTILLED_KEY = "redraft_format"
DISTILLED_VERSION = 1


def careful_decoder(checkpoint: Checkpoint) -> str:
    """A model with no mask has only its own."""
    return checkpoint.default_decoder if checkpoint.config.uniform_noise else "threshold:threshold=0.95"


def distilled_row(
    row: Row, prompt: Sequence[int], result: Result, tokenizer: Tokenizer
) -> dict[str, Any] | None:
    """None for an unfinished or empty answer, which would teach the model to stop too soon."""
    reply = _read_reply(row, prompt, result, tokenizer)
    if result.finish_reason != "stop" or not (reply.text.strip() or reply.tool_calls):
        return None
    parts = {"reasoning_content": reply.reasoning, "tool_calls": reply.tool_calls}
    message = {"role": "assistant", "content": reply.text} | {
        key: part for key, part in parts.items() if part
    }
    return {DISTILLED_KEY: DISTILLED_VERSION, "messages": [*row.question(), message]} | row.template_columns()


def _read_reply(row: Row, prompt: Sequence[int], result: Result, tokenizer: Tokenizer) -> Reply:
    """Text cannot hold control tokens. So where they mark reasoning and calls, those are kept apart."""
    markers = {index: text for text, index in tokenizer.markers.items()}
    if not tokenizer.template or markers.keys().isdisjoint(result.token_ids):
        return Reply(result.text)
    marked = ""
    for is_marker, run in groupby(result.token_ids, markers.__contains__):
        ids = list(run)
        marked += "".join(markers[each] for each in ids) if is_marker else tokenizer.decode(ids, bool(marked))
    try:
        tools = parse_tools(row.template_columns().get("tools"))
    except RedraftError:  # no call of these can be read, so the answer is dropped
        return Reply()
    parser = ReplyParser(tokenizer.call_format, tools, tokenizer.opens_reasoning(prompt), markers.values())
    return parser.feed(marked, ended=True)

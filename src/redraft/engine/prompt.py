"""From what a caller gives to token ids, and to the constraint on their answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.tokenizer import Messages
from redraft.checkpoint.tools import Tools, parse_tools
from redraft.decoding.constraint import Constraint
from redraft.engine.options import CHAT_OPTIONS, Options
from redraft.errors import require

# Raw text, token ids, or a conversation for the chat template.
Prompt = str | Sequence[int] | Messages


class ChatIds(list[int]):
    """The token ids of a conversation. The answer to one may hold reasoning and tool calls."""


def prompt_ids(prompt: Prompt, options: Options, checkpoint: Checkpoint) -> list[int]:
    if isinstance(prompt, ChatIds):
        return prompt
    items = prompt if isinstance(prompt, str) else as_list(prompt)
    if items and isinstance(items[0], Mapping):
        return chat_ids(items, options, checkpoint)
    for name in CHAT_OPTIONS:
        require(not getattr(options, name), f"{name} is for conversations; send messages, or leave it out")
    return checkpoint.tokenizer.encode(items, checkpoint.config.context) if isinstance(items, str) else items


def chat_ids(messages: Any, options: Options, checkpoint: Checkpoint) -> ChatIds:
    arguments = dict(options.chat_template_kwargs or {})
    if tools := tools_of(options):
        arguments["tools"] = tools.definitions
    return ChatIds(
        checkpoint.tokenizer.encode_chat(
            messages, arguments, checkpoint.config.context, options.continue_final_message
        )
    )


def tools_of(options: Options) -> Tools | None:
    return parse_tools(list(options.tools) or None, options.tool_choice, options.parallel_tool_calls)


def constraint_of(ids: Sequence[int], options: Options, checkpoint: Checkpoint) -> Constraint | None:
    tools = tools_of(options)
    if not options.constraint_name and not tools:
        return None
    from redraft.engine.grammar import compile_constraint  # imports llguidance

    return compile_constraint(options, checkpoint, ids if isinstance(ids, ChatIds) else None, tools)


def as_list(prompt: Any) -> list[Any]:
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # an array or a tensor
    require(
        isinstance(items, list | tuple | range),
        f"a prompt is text, a list of token ids or a list of messages, not {type(items).__name__}",
    )
    return list(items)

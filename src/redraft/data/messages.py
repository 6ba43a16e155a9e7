"""Messages and tools as datasets store them, in the form that chat templates read."""

import ast
import json
from contextlib import suppress
from typing import Any

from redraft.errors import require

Message = dict[str, Any]

ROLES = {
    "human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "ai": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant",
    "observation": "tool", "function": "tool", "function_response": "tool", "function-response": "tool",
}  # fmt: skip
CALLING_ROLES = ("function_call", "function-call", "tool_call")  # ShareGPT gives a call a turn of its own
KEYS = {"from": "role", "value": "content", "text": "content"}
# OpenAI's and Axolotl's ways to say that a reply is there for context, and is not to be learnt.
SUPERVISION_KEYS = ("weight", "train", "training")
TEXT_ONLY = (
    "a message holds an image or another part that is not text, and Redraft runs models on text alone; "
    "leave that part out"
)


def unpacked(value: Any) -> Any:
    """A list or an object that a table's cell holds as JSON, or as Python prints it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def read_messages(stored: Any, column: str) -> list[Message]:
    stored = unpacked(stored)
    if isinstance(stored, dict) and all(isinstance(each, list) for each in stored.values()):
        stored = [dict(zip(stored, cells, strict=False)) for cells in zip(*stored.values(), strict=False)]
    require(
        isinstance(stored, list) and stored and all(isinstance(each, dict) for each in stored),
        f'"{column}" must be a list of messages, each with a "role" and a "content"',
    )
    messages: list[Message] = []
    for message in map(_message, stored):
        if message.get("tool_calls") and not message["content"] and _is_only_text(messages[-1:]):
            messages[-1]["tool_calls"] = message["tool_calls"]  # words and then a call make one turn
        else:
            messages.append(message)
    return messages


def read_tools(stored: Any) -> list[Any]:
    tools = unpacked(stored)
    tools = [unpacked(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    require(all(isinstance(tool, dict) for tool in tools), '"tools" must be a list of JSON objects')
    # LLaMA-Factory keeps bare functions, as text.
    return [_as_function(tool) for tool in tools] if isinstance(stored, str) else tools


def is_supervised(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key, True) for key in SUPERVISION_KEYS)


def _message(stored: dict[str, Any]) -> Message:
    given = {key: value for key, value in stored.items() if value is not None and value != []}
    message = {(key if KEYS.get(key) in given else KEYS.get(key, key)): each for key, each in given.items()}
    require(isinstance(message.get("role"), str), 'each message needs a "role" and a "content"')
    role = message["role"].lower()
    message["role"] = ROLES.get(role, role if role in ("system", "user", "assistant") else message["role"])
    if role in CALLING_ROLES:
        message |= {"role": "assistant", "tool_calls": message.pop("content", None)}
    if "function_call" in message:  # OpenAI's earlier form
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        calls = unpacked(message["tool_calls"])
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if message["role"] == "assistant":
        message.setdefault("content", "")
    content = message.get("content")
    if type(content) in (int, float) or (message["role"] == "tool" and isinstance(content, dict)):
        message["content"] = json.dumps(content, ensure_ascii=False)
    return join_parts(message)


def join_parts(message: Any) -> Message:
    """The message, with content that comes in parts as one text."""
    parts = message.get("content")
    require(not message.get("images"), TEXT_ONLY)  # as Ollama's clients send them
    if not isinstance(parts, list | tuple):
        return dict(message)
    require(all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts), TEXT_ONLY)
    return {**message, "content": "".join(part["text"] for part in parts)}


def _call(stored: Any) -> dict[str, Any]:
    require(isinstance(stored, dict), 'a tool call must be a JSON object with a "name" and "arguments"')
    call = _as_function(stored)
    function = dict(call["function"])
    if "arguments" in function:  # OpenAI keeps them as text, but templates want the object
        function["arguments"] = unpacked(function["arguments"])
    return call | {"function": function}


def _as_function(item: dict[str, Any]) -> dict[str, Any]:
    return item if isinstance(item.get("function"), dict) else {"type": "function", "function": item}


def _is_only_text(messages: list[Message]) -> bool:
    return any(each["role"] == "assistant" and "tool_calls" not in each for each in messages)

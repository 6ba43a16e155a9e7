"""Tools, calls and results as ordinary messages, for a chat template that has no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from redraft.checkpoint.call_formats import JsonCalls
from redraft.data.messages import Message

INSTRUCTIONS = """You can call these functions:
{functions}

To call one, reply in exactly this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Once you are given its result, answer the user in plain words."""
USE_RESULTS = "\n\nUse this to answer."


def describe_tools(messages: list[Message], tools: Sequence[Any], has_system_role: bool) -> list[Message]:
    functions = "\n".join(json.dumps(_function(tool), ensure_ascii=False) for tool in tools)
    instructions, first, rest = INSTRUCTIONS.format(functions=functions), messages[0], messages[1:]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def spell_out_calls(messages: list[Message]) -> list[Message]:
    """A call that has been answered moves, with its result, into the user's turn.

    Left in the assistant's turn, it is what a small model would say again, in place of an answer.
    """
    spelled: list[Message] = []
    calls: list[Mapping[str, Any]] = []  # whose results are to come
    for message, following in zip(messages, [*messages[1:], {"role": None}], strict=True):
        if message["role"] == "tool":
            _add_to_users_turn(spelled, f"{_take_call(calls, message)} returned: {message['content']}")
        elif message.get("tool_calls") and following["role"] == "tool":
            calls = list(message["tool_calls"])
            if message["content"]:
                spelled.append(message)
        elif spelled and spelled[-1].get("has_results") and message["role"] == "user":
            _add_to_users_turn(spelled, message["content"])
        else:
            written = [
                JsonCalls().write(*_name_and_arguments(call)) for call in message.get("tool_calls") or ()
            ]
            spelled.append(message | {"content": "\n".join(filter(None, [message["content"], *written]))})
    return [
        each | {"content": each["content"] + USE_RESULTS} if each.get("has_results") else each
        for each in spelled
    ]


def _add_to_users_turn(messages: list[Message], text: str) -> None:
    """Some templates want the roles to alternate."""
    earlier = messages.pop()["content"] + "\n\n" if messages and messages[-1]["role"] == "user" else ""
    messages.append({"role": "user", "content": earlier + text, "has_results": True})


def _take_call(calls: list[Mapping[str, Any]], result: Message) -> str:
    """The call that has the result's id, or else the next in order, written as in Python."""
    if not calls:
        return "A function"
    index = next((at for at, call in enumerate(calls) if call.get("id") == result.get("tool_call_id")), 0)
    name, arguments = _name_and_arguments(calls.pop(index))
    return f"{name}({json.dumps(arguments, ensure_ascii=False)})"


def _name_and_arguments(call: Mapping[str, Any]) -> tuple[Any, Any]:
    return _function(call).get("name"), _function(call).get("arguments") or {}


def _function(item: Mapping[str, Any]) -> Mapping[str, Any]:
    return item.get("function", item)

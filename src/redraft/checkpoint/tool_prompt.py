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
Its result comes back in <tool_response> tags. Use the result to answer the user in plain words."""


def describe_tools(messages: list[Message], tools: Sequence[Any], has_system_role: bool) -> list[Message]:
    functions = "\n".join(json.dumps(_function(tool), ensure_ascii=False) for tool in tools)
    instructions, first, rest = INSTRUCTIONS.format(functions=functions), messages[0], messages[1:]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def spell_out_calls(messages: list[Message]) -> list[Message]:
    """Results in a row become one message from the user, since some templates want roles to alternate."""
    spelled: list[Message] = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            earlier = spelled.pop()["content"] + "\n" if follows_result else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            spelled.append({"role": "user", "content": earlier + result})
        else:
            functions = map(_function, message.get("tool_calls") or ())
            calls = [JsonCalls().write(each.get("name"), each.get("arguments") or {}) for each in functions]
            spelled.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        follows_result = message["role"] == "tool"
    return spelled


def _function(item: Mapping[str, Any]) -> Mapping[str, Any]:
    return item.get("function", item)

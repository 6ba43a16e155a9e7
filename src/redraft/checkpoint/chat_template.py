"""A conversation as text, through a checkpoint's chat template."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2

from redraft.checkpoint.call_formats import format_of
from redraft.checkpoint.tool_prompt import describe_tools, spell_out_calls
from redraft.data.messages import join_parts, unpacked
from redraft.errors import RedraftError, one_line, require

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]

# The renderer's own parameters, which a template's arguments may not replace.
RESERVED = {
    "conversations", "messages", "chat_template", "add_generation_prompt", "continue_final_message",
    "return_assistant_tokens_mask",
}  # fmt: skip
END_MARK = "\ufdd2\ufdd3"  # Unicode reserves these for a program's internal use


class ChatTemplate:
    def __init__(self, source: str | dict[str, str] | None, variables: Mapping[str, Any]) -> None:
        """`source` may hold several templates by name. `variables` are what every rendering is given."""
        named = source if isinstance(source, dict) else {}
        self.source = source.get("default") if isinstance(source, dict) else source
        self._tool_use = named.get("tool_use", self.source)
        self.call_format = format_of(self._tool_use)
        self._variables = variables
        self._reported: set[str] = set()

    def render(
        self, messages: Messages, arguments: Mapping[str, Any] | None = None, reply: bool = True
    ) -> str:
        """With `reply`, the text ends where the model's answer begins."""
        arguments = arguments or {}
        require(
            self._source_for(arguments),
            "this model has no chat template; send raw text (--raw, or LLM.generate)",
        )
        reserved = ", ".join(RESERVED & arguments.keys())
        require(not reserved, f"{reserved} cannot be passed to the chat template; leave it out")
        tools = arguments.get("tools") or ()
        are_objects = isinstance(tools, list | tuple) and all(isinstance(each, Mapping) for each in tools)
        require(are_objects, "tools must be a list of JSON objects")
        conversation = checked_messages(messages)
        if not self.reads("tool_calls", arguments):
            conversation = spell_out_calls(conversation)
        if tools and not self.reads("tools", arguments):
            conversation = describe_tools(conversation, tools, self._has_system_role)
        text = self._run(conversation, arguments, reply)
        for message in conversation:
            # A template may trim text or quote it, and rightly leaves out earlier replies' reasoning.
            longest_word = max(re.findall("[A-Za-z]+", message["content"][:200]), key=len, default="")
            if message["role"] != "assistant" and longest_word not in text:
                self.report_left_out(f"{message['role']} messages")
        return text

    def render_unfinished(self, messages: Messages, arguments: Mapping[str, Any] | None = None) -> str:
        """The text ends within the last message, so that the model carries that on."""
        *earlier, last = checked_messages(messages)
        require(last["role"] == "assistant", "continue_final_message needs the assistant's message last")
        marked = [*earlier, last | {"content": last["content"] + END_MARK}]
        text, found, _ = self.render(marked, arguments, reply=False).rpartition(END_MARK)
        require(found, "this model's chat template leaves out the last message, so it cannot be continued")
        return text

    def reads(self, key: str, arguments: Mapping[str, Any]) -> bool:
        return key in (self._source_for(arguments) or "")

    def markup(self) -> str:
        """What the template writes around the turns of a plain conversation."""
        turns = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]
        for conversation in (turns, turns[1:]):  # some templates refuse a system message
            with suppress(RedraftError):
                return self.render(conversation, reply=False)
        return ""

    def report_left_out(self, part: str) -> None:
        if part not in self._reported:
            self._reported.add(part)
            log.warning("this model's chat template leaves out %s, so the model will not see that", part)

    @cached_property
    def _has_system_role(self) -> bool:
        turns = [{"role": "system", "content": END_MARK}, {"role": "user", "content": "."}]
        with suppress(RedraftError):
            return END_MARK in self._run(turns, {}, reply=True)
        return False

    def _run(self, conversation: list[dict[str, Any]], arguments: Mapping[str, Any], reply: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        try:
            [text], _ = render_jinja_template(
                [conversation],
                chat_template=self._source_for(arguments),
                add_generation_prompt=reply,
                **{**self._variables, **arguments},
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RedraftError(f"the chat template refused these messages: {one_line(error)}") from None
        return text

    def _source_for(self, arguments: Mapping[str, Any]) -> str | None:
        return self._tool_use if arguments.get("tools") else self.source


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string has been changed, however deep it lies."""
    if isinstance(value, Mapping):
        return {map_text(key, change): map_text(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    """Copies in the form that templates read."""
    require(isinstance(messages, list | tuple) and messages, "messages must be a non-empty list")
    return [_checked(message) for message in messages]


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI keeps a call's arguments as text, but templates want the object."""
    if not (calls := message.get("tool_calls")):
        return message
    require(
        isinstance(calls, list | tuple)
        and all(
            isinstance(call, Mapping) and isinstance(call.get("function", {}), Mapping) for call in calls
        ),
        'tool_calls must be a list of {"id": ..., "function": {"name": ..., "arguments": ...}}',
    )
    parsed = [dict(call) for call in calls]
    for call in parsed:
        if isinstance(arguments := call.get("function", {}).get("arguments"), str):
            call["function"] = {**call["function"], "arguments": unpacked(arguments or "{}")}
    return message | {"tool_calls": parsed}


def _checked(message: Mapping[str, Any]) -> dict[str, Any]:
    needs = 'each message needs a "role" and a "content", both text'
    require(isinstance(message, Mapping) and isinstance(message.get("role"), str), needs)
    checked = _with_parsed_arguments(join_parts(message))
    if checked.get("content") is None and (checked.get("tool_calls") or checked.get("reasoning_content")):
        checked["content"] = ""
    require(isinstance(checked.get("content"), str), needs)
    return checked

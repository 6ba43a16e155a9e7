"""A conversation as text, through a checkpoint's chat template."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jinja2

from redraft.data.messages import join_parts
from redraft.errors import RedraftError, one_line, require

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]

# The renderer's own parameters, which a template's arguments may not replace.
RESERVED = {
    "conversations", "messages", "chat_template", "add_generation_prompt", "continue_final_message",
    "return_assistant_tokens_mask",
}  # fmt: skip


class ChatTemplate:
    def __init__(self, source: str | dict[str, str] | None, variables: Mapping[str, Any]) -> None:
        """`source` may hold several templates by name. `variables` are what every rendering is given."""
        named = source if isinstance(source, dict) else {}
        self.source = source.get("default") if isinstance(source, dict) else source
        self._tool_use = named.get("tool_use", self.source)
        self._variables = variables
        self._reported: set[str] = set()

    def render(
        self, messages: Messages, arguments: Mapping[str, Any] | None = None, reply: bool = True
    ) -> str:
        """With `reply`, the text ends where the model's answer begins."""
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        arguments = arguments or {}
        source = self._source_for(arguments)
        require(source, "this model has no chat template; send raw text (--raw, or LLM.generate)")
        require(isinstance(messages, list | tuple) and messages, "messages must be a non-empty list")
        reserved = ", ".join(RESERVED & arguments.keys())
        require(not reserved, f"{reserved} cannot be passed to the chat template; leave it out")
        conversation = [_checked(message) for message in messages]
        for holder, key in [(arguments, "tools"), *((message, "tool_calls") for message in conversation)]:
            if holder.get(key) and not self.reads(key, arguments):
                self.report_left_out(key)
        try:
            [text], _ = render_jinja_template(
                [conversation],
                chat_template=source,
                add_generation_prompt=reply,
                **{**self._variables, **arguments},
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RedraftError(f"the chat template refused these messages: {one_line(error)}") from None
        for message in conversation:
            # A template may trim text or quote it, and rightly leaves out earlier replies' reasoning.
            longest_word = max(re.findall("[A-Za-z]+", message["content"][:200]), key=len, default="")
            if message["role"] != "assistant" and longest_word not in text:
                self.report_left_out(f"{message['role']} messages")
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

    def _source_for(self, arguments: Mapping[str, Any]) -> str | None:
        return self._tool_use if arguments.get("tools") else self.source


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string has been changed, however deep it lies."""
    if isinstance(value, Mapping):
        whole = join_parts(value) if "role" in value else value  # a word may be split between two parts
        return {map_text(key, change): map_text(each, change) for key, each in whole.items()}
    if isinstance(value, list | tuple):
        return [map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _checked(message: Mapping[str, Any]) -> dict[str, Any]:
    needs = 'each message needs a "role" and a "content", both text'
    require(isinstance(message, Mapping) and isinstance(message.get("role"), str), needs)
    checked = join_parts(message)
    if checked.get("content") is None and checked.get("tool_calls"):
        checked["content"] = ""
    require(isinstance(checked.get("content"), str), needs)
    return checked

"""Splits a reply into reasoning, text and tool calls. The result does not depend on how it arrives."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from redraft.checkpoint.call_formats import CallFormat, JsonCalls
from redraft.checkpoint.tools import Json, Tools

# Llama writes a call with no marker before it, and so do models that were never taught the markers.
BARE_OPENINGS = ('{"name"', '[{"name"', '```json{"name"')
FENCE = re.compile(r"\A```json|```\Z")


@dataclass
class Reply:
    """A whole reply, or what is new in one."""

    text: str = ""
    reasoning: str | None = None
    tool_calls: list[Json] = field(default_factory=list)  # in OpenAI's shape


class ReplyParser:
    """Each state takes what it can from the buffer, and says whether it has handed over to another."""

    def __init__(
        self, style: CallFormat, tools: Tools | None, is_reasoning: bool, unseen: Collection[str] = ()
    ) -> None:
        """`unseen` are the markers that are control tokens: they guide the parsing, but are never text."""
        self.style, self.unseen = style, unseen
        self.functions = tools.functions if tools else {}
        self._state: Callable[[], bool] = self._reasoning if is_reasoning else self._start
        self._buffer, self._ended, self._new = "", False, Reply()
        self._trims = is_reasoning  # whether a marker came last, so that whitespace is only padding
        self._searched = 0  # how much of a call's body is known not to close it

    def feed(self, text: str, ended: bool) -> Reply:
        self._buffer, self._ended, self._new = self._buffer + text, ended, Reply()
        while self._state():
            pass
        return self._new

    def _start(self) -> bool:
        opening, opener = self._buffer.lstrip(), self.style.reasoning_opener
        if opening.startswith(opener):
            return self._pass(opener, self._reasoning)
        if opener.startswith(opening) and not self._ended:
            return False
        self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        closer = self.style.reasoning_closer
        if piece := self._take_before(closer):
            self._new.reasoning = (self._new.reasoning or "") + piece
        return closer in self._buffer and self._pass(closer, self._answer)

    def _answer(self) -> bool:
        """An answer that begins like a bare call is held back until its end shows whether it is one."""
        if self.functions and isinstance(self.style, JsonCalls):
            opening = "".join(self._buffer[:64].split())
            if any(each.startswith(opening[: len(each)]) for each in BARE_OPENINGS):
                if not self._ended:
                    return False
                if self._add_calls(FENCE.sub("", self._buffer.strip())):
                    self._buffer = ""
        self._state = self._text
        return True

    def _text(self) -> bool:
        opener = self.style.opener if self.functions else ""
        self._new.text += self._take_before(opener)
        if not opener or opener not in self._buffer:
            return False
        self._state, self._searched = self._call, self._buffer.index(opener) + len(opener)
        return True

    def _call(self) -> bool:
        """An argument may hold the closer, so a call ends at the first that leaves it well formed."""
        opener, closer, buffer = self.style.opener, self.style.closer, self._buffer
        begin = buffer.index(opener) + len(opener)
        while closer and (end := buffer.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if self._add_calls(buffer[begin:end]):
                return self._pass(buffer[: self._searched], self._text)
        if not self._ended:
            return False
        if self._add_calls(buffer[begin:]):
            return self._pass(buffer, self._text)
        # It was cut off or is malformed, so the client gets what the model wrote.
        self._new.text += self._visible(buffer[:begin])
        self._buffer, self._state, self._trims = buffer[begin:], self._text, False
        return True

    def _add_calls(self, body: str) -> bool:
        try:
            calls = self.style.parse(body, self.functions)
            written = [json.dumps(call.arguments, ensure_ascii=False, allow_nan=False) for call in calls]
            "".join(written).encode()  # JSON's escapes can spell half of a character
        except (ValueError, RecursionError):
            return False
        if not calls or any(call.name not in self.functions for call in calls):
            return False
        for call, arguments in zip(calls, written, strict=True):
            function = {"name": call.name, "arguments": arguments}
            self._new.tool_calls.append({"id": self.style.new_id(), "type": "function", "function": function})
        return True

    def _pass(self, marker: str, state: Callable[[], bool]) -> bool:
        self._buffer, self._state, self._trims = self._buffer.partition(marker)[2], state, True
        return True

    def _take_before(self, marker: str) -> str:
        """What can be neither a part of the marker nor the padding before it."""
        buffer = self._buffer.lstrip() if self._trims else self._buffer
        if marker and marker in buffer:
            piece = buffer[: buffer.index(marker)].rstrip()
        elif marker and not self._ended:
            begun = max(size for size in range(len(marker)) if buffer.endswith(marker[:size]))
            piece = buffer[: len(buffer) - begun].rstrip()
        else:
            piece = buffer
        self._buffer, self._trims = buffer[len(piece) :], self._trims and not piece
        return self._visible(piece)

    def _visible(self, text: str) -> str:
        for marker in self.unseen:
            text = text.replace(marker, "")
        return text

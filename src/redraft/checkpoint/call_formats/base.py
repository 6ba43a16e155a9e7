import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from redraft.checkpoint.call_formats.lark import Lark
from redraft.checkpoint.tools import Json


class Call(NamedTuple):
    name: str
    arguments: Json


class CallFormat(ABC):
    """A call is `opener`, a body and `closer`. Without a closer, it lasts to the end of the reply."""

    opener, closer = "<tool_call>", "</tool_call>"
    separator: str | None = "\n"  # between calls; None if a reply can have only one opener
    reasoning_opener, reasoning_closer = "<think>", "</think>"
    reasoning_switch = ""  # a token in the prompt that asks the model to open its reasoning itself
    quote = ""  # around strings, if the format has a marker for that

    @abstractmethod
    def parse(self, body: str, functions: Mapping[str, Json]) -> list[Call]:
        """Raises ValueError if the body is malformed."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, parameters: Json) -> str:
        """The grammar of one call of this function."""

    def body_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """The grammar of what lies between an opener and a closer."""
        return call

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

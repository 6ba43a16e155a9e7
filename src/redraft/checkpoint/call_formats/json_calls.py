"""Calls written as JSON objects with a name and arguments."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from redraft.checkpoint.call_formats.base import Call, CallFormat
from redraft.checkpoint.call_formats.lark import Lark
from redraft.checkpoint.tools import Json


class JsonCalls(CallFormat):
    """Qwen's format, which Dream, SDAR, Fast-dLLM v2 and LLaDA2 share."""

    arguments_key = "arguments"

    def parse(self, body: str, functions: Mapping[str, Json]) -> list[Call]:
        written = json.loads(body, strict=False)  # models put real newlines in strings
        return [_call(each) for each in (written if isinstance(written, list) else [written])]

    def write(self, name: Any, arguments: Any) -> str:
        body = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opener}\n{body}\n{self.closer}"

    def call_rule(self, lark: Lark, name: str, parameters: Json) -> str:
        head = lark.literal(f'{{"name": "{name}", "{self.arguments_key}": ')
        return f'{head} {lark.json(parameters)} "}}"'

    def body_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return rf'"\n" {call} "\n"'


class LlamaCalls(JsonCalls):
    """The whole reply is one object."""

    opener, closer, separator, arguments_key = "", "", None, "parameters"

    def body_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return call


class MistralCalls(JsonCalls):
    """One list holds all the calls."""

    opener, closer, separator = "[TOOL_CALLS]", "", None

    def body_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        others = f'(", " {call})*' if parallel else ""
        return f'/ ?\\[/ {call} {others} "]"'

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9]  # its template refuses any other length


def _call(written: Any) -> Call:
    match written:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict | None):
                return Call(name, arguments or {})
        case {"name": str(name), **others} if not others:
            return Call(name, {})
    raise ValueError("not a call")

"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from redraft.checkpoint.tools import Json
from redraft.decoding.json_schema import JSON_OPTIONS

ANY_TEXT = "/(?s:.*)/"
DEFINITIONS = ("$defs", "definitions")
# Keywords that allow or forbid no value.
ANNOTATIONS = {
    "title", "description", "default", "examples", "deprecated", "$schema", "$comment", "x-guidance",
    *DEFINITIONS,
}  # fmt: skip


class Lark:
    """Each method gives an expression, and keeps the rules that it needs."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are special tokens, which a grammar names by id."""
        self.markers = markers
        self.strict = True  # otherwise, schema keywords that cannot be enforced are ignored
        self._rules: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + body for name, body in self._rules.items())])

    def rule(self, body: str = "", name: str | None = None) -> str:
        """A rule that refers to itself is made first, and given its body by name."""
        name = name or f"rule_{len(self._rules)}"
        self._rules[name] = f": {body}"
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, self.markers)) or '(?!)'})", text)
        written = [
            f"<[{self.markers[piece]}]>" if piece in self.markers else json.dumps(piece, ensure_ascii=False)
            for piece in filter(None, pieces)
        ]
        return " ".join(written) or '""'

    def text_through(self, end: str) -> str:
        """Any text, up to and with the first `end`."""
        if end in self.markers:
            return f"{ANY_TEXT} {self.literal(end)}"
        name = self.rule()
        self._rules[name] = f"[lazy]: {ANY_TEXT} {json.dumps(end)}"
        return name

    def json(self, schema: Any, root: Json | None = None) -> str:
        """`root` is the schema that this one is a part of, and whose definitions it may use."""
        shared = {key: root[key] for key in DEFINITIONS if root and key in root}
        whole = shared | (schema if isinstance(schema, dict) else {"allOf": [schema]})
        return self.rule(
            f"%json {json.dumps(whole | {'x-guidance': JSON_OPTIONS | {'lenient': not self.strict}})}"
        )


def has_only(schema: Any, *keywords: str) -> bool:
    return isinstance(schema, dict) and schema.keys() - ANNOTATIONS <= set(keywords)


def is_plain_string(schema: Any) -> bool:
    return has_only(schema, "type") and schema.get("type") == "string"


def is_plain_object(schema: Any) -> bool:
    """Whether listing its properties, some of them optional, says all that is needed to be valid."""
    if not has_only(schema, "type", "properties", "required", "additionalProperties"):
        return False
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.get("type") == "object"
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and (bool(properties) or not schema.get("additionalProperties"))
    )


def listed_strings(schema: Any) -> list[str]:
    """The values of a schema that is an enum of strings and no more."""
    values = schema.get("enum") if has_only(schema, "type", "enum") else None
    strings = isinstance(values, list) and all(isinstance(each, str) for each in values)
    return list(values or ()) if strings and schema.get("type", "string") == "string" else []

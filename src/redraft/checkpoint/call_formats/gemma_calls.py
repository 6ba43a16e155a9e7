"""Gemma's calls: like JSON, but keys are bare, and a control token quotes strings, which have no escapes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from redraft.checkpoint.call_formats.base import Call, CallFormat
from redraft.checkpoint.call_formats.lark import (
    DEFINITIONS,
    Lark,
    has_only,
    is_plain_object,
    is_plain_string,
    listed_strings,
)
from redraft.checkpoint.tools import Json

QUOTE = '<|"|>'
BARE_KEY = r'[^\s"<:,{}\[\]][^"<:,{}\[\]]*'
# JSON's own strings are matched too, so that nothing in them is taken for a key.
PIECE = re.compile(
    rf'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{{,])\s*(?P<key>{BARE_KEY})(?=:)', re.S
)


class GemmaCalls(CallFormat):
    opener, closer, separator, quote = "<|tool_call>", "<tool_call|>", "", QUOTE
    reasoning_opener, reasoning_closer = "<|channel>thought", "<channel|>"
    reasoning_switch = "<|think|>"

    def parse(self, body: str, functions: Mapping[str, Json]) -> list[Call]:
        name, brace, rest = body.strip().removeprefix("call:").partition("{")
        return [Call(name.strip(), json.loads(PIECE.sub(_as_json, brace + rest)))]

    def call_rule(self, lark: Lark, name: str, parameters: Json) -> str:
        return f"{lark.literal(f'call:{name}')} {ValueRules(lark, parameters).value(parameters)}"


def _as_json(piece: re.Match[str]) -> str:
    return json.dumps(piece[piece.lastgroup]) if piece.lastgroup else piece[0]


class ValueRules:
    """A schema's values in Gemma's notation. A part with finer rules, such as a pattern, is JSON."""

    def __init__(self, lark: Lark, root: Json) -> None:
        self.lark, self.root = lark, root
        self._definitions = {
            f"#/{key}/{name}": schema
            for key in DEFINITIONS
            if isinstance(root.get(key), dict)
            for name, schema in root[key].items()
        }
        self._rules: dict[str, str] = {}
        # A reference to any other place has a meaning only within the whole schema.
        references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(root, ensure_ascii=False))
        self._divisible = self._definitions.keys() >= set(references)

    def value(self, schema: Any) -> str:
        lark = self.lark
        if not self._divisible:
            return lark.json(schema)
        if is_plain_string(schema):
            return f"{lark.literal(QUOTE)} {lark.text_through(QUOTE)}"
        if strings := listed_strings(schema):
            return lark.either(lark.literal(QUOTE + each + QUOTE) for each in strings)
        if is_plain_object(schema) and all(re.fullmatch(BARE_KEY, key) for key in schema["properties"]):
            return self._object(schema["properties"], schema.get("required", []))
        if has_only(schema, "type", "items") and schema.get("type") == "array" and schema.get("items"):
            item = lark.rule(self.value(schema["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        if has_only(schema, "anyOf") and schema.get("anyOf") and isinstance(schema["anyOf"], list):
            return lark.either([self.value(option) for option in schema["anyOf"]])
        if has_only(schema, "$ref") and isinstance(schema.get("$ref"), str):
            return self._defined(schema["$ref"])
        return lark.json(schema, self.root)

    def _defined(self, reference: str) -> str:
        if reference not in self._rules:
            name = self._rules[reference] = self.lark.rule()
            self.lark.rule(self.value(self._definitions[reference]), name)
        return self._rules[reference]

    def _object(self, properties: Json, required: list[str]) -> str:
        """Keys are sorted, as the template has them. The rules are built from the last key backwards."""
        lark = self.lark
        opening = following = '""'  # the remaining pairs: if none came before, and if one did
        for key in sorted(properties, key=str.lower, reverse=True):
            pair = lark.rule(f"{lark.literal(key + ':')} {self.value(properties[key])} {following}")
            optional = key not in required
            opening = lark.either([pair, opening]) if optional else pair
            following = lark.either([f'"," {pair}', *[following] * optional])
        return f'"{{" {opening} "}}"'

"""Calls written as tags, with each argument as bare text. Nemotron 3 and Qwen3-Coder write these."""

import json
import re
from collections.abc import Mapping
from typing import Any

from redraft.checkpoint.call_formats.base import Call, CallFormat
from redraft.checkpoint.call_formats.lark import Lark, is_plain_object, is_plain_string, listed_strings
from redraft.checkpoint.tools import Json
from redraft.errors import require

FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.S)
PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.S)
PARAMETER_END = "\n</parameter>\n"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates print them


class XmlCalls(CallFormat):
    def parse(self, body: str, functions: Mapping[str, Json]) -> list[Call]:
        found = FUNCTION.fullmatch(body)
        if not found or PARAMETER.sub("", found[2]).strip():
            raise ValueError("not a call")
        properties = (functions.get(found[1], {}).get("parameters") or {}).get("properties")
        schemas = properties if isinstance(properties, dict) else {}
        return [
            Call(found[1], {key: _value(text, schemas.get(key)) for key, text in PARAMETER.findall(found[2])})
        ]

    def call_rule(self, lark: Lark, name: str, parameters: Json) -> str:
        parameters = {"properties": {}} | parameters
        require(
            is_plain_object(parameters),
            f"this model writes arguments one by one, so give {name} only properties and required",
        )
        parts = [lark.literal(f"\n<function={name}>\n")]
        for key, schema in parameters["properties"].items():
            argument = lark.literal(f"<parameter={key}>\n") + " " + _value_rule(lark, schema, parameters)
            parts.append(argument if key in parameters.get("required", []) else f"({argument})?")
        return " ".join([*parts, lark.literal("</function>\n")])


def _value_rule(lark: Lark, schema: Any, root: Json) -> str:
    """With the closing tag. A string with finer rules, such as a pattern, is quoted as in JSON."""
    if is_plain_string(schema):
        return lark.text_through(PARAMETER_END)
    if strings := listed_strings(schema):
        return lark.either(lark.literal(each + PARAMETER_END) for each in strings)
    return f"{lark.json(schema, root)} {lark.literal(PARAMETER_END)}"


def _value(text: str, schema: Any) -> Any:
    """Only the schema tells the text 1 from the number."""
    if is_plain_string(schema) or listed_strings(schema):
        return text
    try:
        value = json.loads(PYTHON_WORDS.get(text, text))
    except ValueError:
        return text
    wants_text = isinstance(schema, dict) and schema.get("type") == "string"
    return text if wants_text and not isinstance(value, str) else value

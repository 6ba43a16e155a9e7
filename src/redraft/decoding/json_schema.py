"""Prepares a JSON schema for llguidance. What is written under the result is valid under the original."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

# As `json.dumps` writes it. Whitespace then cannot run on, and is forced instead of decoded.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# To the standard, a format that is not known is a remark and no constraint.
KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
SCHEMAS_BY_NAME = ("properties", "patternProperties", "definitions", "$defs")
NESTED_SCHEMAS = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "allOf",
    "oneOf",
)
LARGEST_INTEGER = 9 * 10**18  # which fits 64 bits
OPEN_OBJECT = {"additionalProperties", "patternProperties", "minProperties"}


def prepared(schema: dict[str, Any]) -> dict[str, Any]:
    schema = deepcopy(schema)
    parts = list(_parts(schema))
    # Where several schemas describe one object, none of them lists all of its keys.
    combined = any(
        "allOf" in part
        or "oneOf" in part
        or ({"properties", "required"} & {*part} and {"anyOf", "$ref"} & {*part})
        for part in parts
    )
    for part in parts:
        if part.get("format") not in KNOWN_FORMATS:
            part.pop("format", None)
        if not combined and _lists_its_keys(part):
            part["additionalProperties"] = False  # or a small model invents keys without end
        if not combined and part.get("type") == "integer":
            _bound_digits(part)
    return schema | {"x-guidance": JSON_OPTIONS}


def _bound_digits(part: dict[str, Any]) -> None:
    """So that they cannot run on, unless the schema itself speaks of larger integers."""
    numbers = [value for value in part.values() if isinstance(value, int | float)]
    if "enum" not in part and all(abs(number) < LARGEST_INTEGER for number in numbers):
        part.setdefault("minimum", -LARGEST_INTEGER)
        part.setdefault("maximum", LARGEST_INTEGER)


def _lists_its_keys(part: dict[str, Any]) -> bool:
    properties, required = part.get("properties"), part.get("required", [])
    if not properties or not isinstance(properties, dict) or OPEN_OBJECT & part.keys():
        return False
    if "const" in part or "enum" in part or not isinstance(required, list):
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """It, and every schema within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif key in NESTED_SCHEMAS:
                yield from _parts(value)

"""Checks for the frozen dataclasses that hold users' settings."""

import difflib
import math
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, fields
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from redraft.errors import require

T = TypeVar("T")
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)
_WORDS = {int: "an integer", float: "a number", bool: "true or false", str: "text", type(None): "none"}


def build(cls: type[T], values: Mapping[str, Any], what: str) -> T:
    """Like `cls(**values)`, but an unknown or missing key is refused by name."""
    known = fields(cls)  # type: ignore[arg-type]
    for key in values:
        require_known(key, [field.name for field in known], what)
    for field in known:
        optional = field.default is not MISSING or field.default_factory is not MISSING
        require(field.name in values or optional, f"{what} {field.name!r} is required")
    return cls(**{key: _frozen(value) for key, value in values.items()})


def require_known(name: str, known: Iterable[str], what: str) -> None:
    known = list(known)
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
        require(False, f"unknown {what} {name!r}; {advice}")


def check_types(settings: Any) -> None:
    for name, hint in _hints(type(settings)).items():
        value = getattr(settings, name)
        if not _fits(value, hint):
            require(False, f"{name} must be {_describe(hint)}, not {value!r}")


def check_range(settings: Any, names: str, low: float, high: float = math.inf) -> None:
    """Bounds are inclusive, and a setting of None is not checked."""
    for name in names.split():
        value = getattr(settings, name)
        if value is not None and not low <= value <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            require(False, f"{name} must be {bounds}, not {value}")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin is type:
        return isinstance(value, type) and issubclass(value, arguments[0])
    if origin is tuple:
        return isinstance(value, tuple) and all(_fits(item, arguments[0]) for item in value)
    if hint in (int, float):
        number = isinstance(value, Integral if hint is int else Real) and not isinstance(value, bool)
        return number and abs(value) < math.inf
    return isinstance(value, hint) if isinstance(hint, type) else True


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    if origin is type:
        return f"a subclass of {_describe(arguments[0])}"
    return " or ".join(map(_describe, arguments)) or _WORDS.get(hint, getattr(hint, "__name__", repr(hint)))

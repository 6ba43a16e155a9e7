"""A run's identity: all that decides its results. Runs are resumed or compared only if theirs agree.

An identity maps the name of each part, as a user would say it, to a JSON value. Anything large stands there
as a digest of its content, so that renaming, moving or downloading it again changes nothing.
"""

import hashlib
import json
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

Identity = dict[str, Any]

DIGEST_PREFIX = "sha256:"


def digest(content: object) -> str:
    """Of anything that JSON can hold. The order of a mapping's keys does not count."""
    text = json.dumps(content, sort_keys=True, default=_as_json)
    return DIGEST_PREFIX + hashlib.sha256(text.encode()).hexdigest()


def settings_identity(settings: Any, ignoring: tuple[str, ...] = ()) -> Identity:
    """A dataclass's fields. Defaults are left out, so that a new field does not disown earlier runs."""
    chosen = {
        field.name: getattr(settings, field.name)
        for field in fields(settings)
        if field.name not in ignoring
        and (field.default is MISSING or getattr(settings, field.name) != field.default)
    }
    return as_stored(chosen)


def as_stored(identity: Identity) -> Identity:
    """As it would come back from a JSON file."""
    return json.loads(json.dumps(identity, default=_as_json))


def differences(earlier: Identity, current: Identity) -> list[str]:
    """Such as ["the weights", "max_tokens (16, now 32)"]. A part that is absent equals None."""
    earlier, current = as_stored(earlier), as_stored(current)
    return [
        _describe_change(name, earlier.get(name), current.get(name))
        for name in earlier | current
        if earlier.get(name) != current.get(name)
    ]


def _describe_change(name: str, *values: object) -> str:
    before, after = ("unset" if value is None else json.dumps(value, ensure_ascii=False) for value in values)
    readable = DIGEST_PREFIX not in before + after and len(before + after) < 120
    return f"{name} ({before}, now {after})" if readable else name


def _as_json(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if is_dataclass(value) and type(value).__str__ is object.__str__:
        return settings_identity(value)
    return str(value)

"""Decoders: policies on the host that read a few numbers per position and edit a canvas. No torch here.

All that the author of a new decoder needs is exported here. examples/margin_decoder has one.
"""

from contextlib import suppress

from redraft.decoding.autoregressive import Autoregressive
from redraft.decoding.canvas import Canvas
from redraft.decoding.commit_rules import CommitRule, Entropy, Factor, Hierarchical, Threshold, Vanilla
from redraft.decoding.decoder import Decoder, Prediction, Read, Steps, or_most_confident
from redraft.decoding.dream import Dream
from redraft.decoding.edit import Edit
from redraft.decoding.entropy_bound import EntropyBound
from redraft.decoding.rdd import RDD
from redraft.decoding.redraft import Redraft
from redraft.decoding.registry import DECODERS, available_decoders, find_decoder
from redraft.decoding.reshape import Reshape
from redraft.decoding.saber import Saber
from redraft.decoding.spd import SPD
from redraft.decoding.speculative import Speculative
from redraft.errors import require
from redraft.utils.settings import build, check_range, check_types

__all__ = [
    "DECODERS", "RDD", "SPD", "Autoregressive", "Canvas", "CommitRule", "Decoder", "Dream", "Edit", "Entropy",
    "EntropyBound", "Factor", "Hierarchical", "Prediction", "Read", "Redraft", "Reshape", "Saber",
    "Speculative", "Steps", "Threshold", "Vanilla", "available_decoders", "check_range", "check_types",
    "or_most_confident", "parse_decoder",
]  # fmt: skip


def parse_decoder(spec: str | Decoder | type[Decoder]) -> Decoder:
    """Text is `name` or `name:key=value,...`, as `str(decoder)` writes it. A class gets its defaults."""
    if isinstance(spec, str):
        name, _, settings = (part.strip() for part in spec.partition(":"))
        decoder = build(find_decoder(name), _parse_settings(name, settings), f"{name} key")
        check_types(decoder)  # another package's may not check its own
        return decoder
    cls = spec if isinstance(spec, type) else type(spec)
    require(
        issubclass(cls, Decoder), f"decoder must be a name or a subclass of redraft.Decoder, not {spec!r}"
    )
    require(hasattr(cls, "name"), f'{cls.__name__} needs a name; give the class a line name = "..."')
    return spec if isinstance(spec, Decoder) else build(spec, {}, f"{spec.name} key")


def _parse_settings(name: str, settings: str) -> dict[str, object]:
    values: dict[str, object] = {}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        require(
            equals and key not in values, f"write {name}'s settings once each as key=value, not {setting!r}"
        )
        values[key] = _parse_value(value)
    return values


def _parse_value(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)

"""Decoders: policies on the host that read a few numbers per position and edit a canvas. No torch here."""

from contextlib import suppress

from redraft.decoding.autoregressive import Autoregressive
from redraft.decoding.commit_rules import Entropy, Factor, Hierarchical, Threshold, Vanilla
from redraft.decoding.decoder import Decoder
from redraft.decoding.dream import Dream
from redraft.decoding.edit import Edit
from redraft.decoding.rdd import RDD
from redraft.decoding.redraft import Redraft
from redraft.decoding.saber import Saber
from redraft.decoding.spd import SPD
from redraft.decoding.speculative import Speculative
from redraft.errors import require
from redraft.utils.settings import build, require_known

DECODERS: dict[str, type[Decoder]] = {
    cls.name: cls
    for cls in (
        Vanilla,
        Threshold,
        Factor,
        Hierarchical,
        Entropy,
        Dream,
        Saber,
        Edit,
        SPD,
        RDD,
        Redraft,
        Autoregressive,
        Speculative,
    )
}


def parse_decoder(spec: str | Decoder) -> Decoder:
    """`name` or `name:key=value,...`. `str(decoder)` gives the spec back."""
    if isinstance(spec, Decoder):
        return spec
    name, _, settings = (part.strip() for part in spec.partition(":"))
    require_known(name, DECODERS, "decoder")
    values: dict[str, object] = {}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        require(
            equals and key not in values, f"write {name}'s settings once each as key=value, not {setting!r}"
        )
        values[key] = _parse_value(value)
    return build(DECODERS[name], values, f"{name} key")


def _parse_value(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)

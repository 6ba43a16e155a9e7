"""Finds a decoder by its name: among Redraft's own, then among those that other packages register."""

import logging
from collections import defaultdict
from dataclasses import MISSING, fields
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from redraft.decoding.autoregressive import Autoregressive
from redraft.decoding.commit_rules import Entropy, Factor, Hierarchical, Threshold, Vanilla
from redraft.decoding.decoder import Decoder
from redraft.decoding.dream import Dream
from redraft.decoding.edit import Edit
from redraft.decoding.entropy_bound import EntropyBound
from redraft.decoding.rdd import RDD
from redraft.decoding.redraft import Redraft
from redraft.decoding.reshape import Reshape
from redraft.decoding.saber import Saber
from redraft.decoding.spd import SPD
from redraft.decoding.speculative import Speculative
from redraft.errors import RedraftError, one_line, require
from redraft.utils.settings import require_known

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "redraft.decoders"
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
        Reshape,
        SPD,
        RDD,
        Redraft,
        Autoregressive,
        Speculative,
        EntropyBound,
    )
}


def find_decoder(name: str) -> type[Decoder]:
    """Another package is imported only when its decoder is asked for, so a broken one harms no other."""
    if name in DECODERS:
        return DECODERS[name]
    require_known(name, [*DECODERS, *registered()], "decoder")
    targets = sorted({entry.value for entry in registered()[name]})
    require(len(targets) == 1, f"the decoder {name!r} is both {' and '.join(targets)}; uninstall one of them")
    return _load(registered()[name][0])


def available_decoders() -> dict[str, type[Decoder]]:
    """Every decoder that can run without being given a setting."""
    found = {}
    for name in [*DECODERS, *registered()]:
        try:
            cls = find_decoder(name)
        except RedraftError as error:
            log.warning("%s", error)
            continue
        if all(field.default is not MISSING for field in fields(cls)):
            found[name] = cls
    return found


@cache
def registered() -> dict[str, list[EntryPoint]]:
    entries = defaultdict(list)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name in DECODERS:
            log.warning(
                "%s is ignored, since %r is Redraft's own decoder; rename it", entry.value, entry.name
            )
        else:
            entries[entry.name].append(entry)
    return dict(entries)


def _load(entry: EntryPoint) -> type[Decoder]:
    try:
        cls = entry.load()
    except Exception as error:  # it is another package's code, which may raise anything
        raise RedraftError(
            f"the decoder {entry.name!r} cannot be imported from {entry.value} ({one_line(error)}); "
            "repair or uninstall its package"
        ) from error
    # Results and journals record a decoder by its `name`, which must therefore lead back to it.
    require(
        isinstance(cls, type) and issubclass(cls, Decoder) and getattr(cls, "name", None) == entry.name,
        f"{entry.value} must be a subclass of redraft.Decoder with name = {entry.name!r}",
    )
    return cls

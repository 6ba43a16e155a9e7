from dataclasses import dataclass, fields
from typing import Any

from redraft.decoding import Decoder, parse_decoder
from redraft.decoding.spans import Cache
from redraft.errors import require
from redraft.utils.settings import build, check_range, check_types


@dataclass(frozen=True)
class Options:
    """One request's settings. None leaves the choice to the model."""

    max_tokens: int | None = None
    decoder: str | Decoder | None = None
    cache: Cache | None = None
    refresh_every: tuple[int, ...] = ()  # under the features cache: steps for the prompt, and for the answer
    block_size: int | None = None
    stop: tuple[str, ...] = ()
    suffix: str = ""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    ignore_eos: bool = False
    trace: bool = False
    prefix_cache: bool = True  # False takes nothing from earlier requests

    def __post_init__(self) -> None:
        if isinstance(self.stop, str | list):
            object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        check_types(self)
        check_range(self, "max_tokens block_size", 1)
        check_range(self, "temperature top_k", 0)
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
        steps = self.refresh_every
        require(
            not steps or (len(steps) == 2 and min(steps) > 0), "refresh_every must be two positive integers"
        )
        require(all(self.stop), "a stop string cannot be empty")


def parse_options(given: dict[str, Any]) -> Options:
    values = dict(given)
    for field in fields(Options):
        if values.get(field.name) is None:
            values.pop(field.name, None)
    if isinstance(values.get("decoder"), str):
        values["decoder"] = parse_decoder(values["decoder"])
    return build(Options, values, "option")

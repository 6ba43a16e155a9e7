"""The formats of linear modules' weights: those that `quantize` makes, and in `formats`, checkpoints' own."""

from functools import cache
from typing import Any

from redraft.errors import require
from redraft.quantization.formats import read_format
from redraft.quantization.method import LinearMethod
from redraft.quantization.unquantized import UNQUANTIZED
from redraft.utils.modules import defined_in


@cache
def methods() -> dict[str, LinearMethod]:
    """Each file here that defines a `METHOD` adds one."""
    return {method.name: method for method in defined_in(__name__, "METHOD")}


def stored_method(raw: dict[str, Any]) -> LinearMethod:
    """The format of the checkpoint whose config.json this is."""
    settings = raw.get("quantization_config")
    return read_format(settings) if settings else UNQUANTIZED


def choose_method(stored: LinearMethod, quantize: str | None, adapted: bool = False) -> LinearMethod:
    """A quantised checkpoint's weights are never quantised again, unless an adapter has changed them."""
    if quantize is None:
        return stored
    require(
        adapted or not stored.prequantized,
        f"the checkpoint is quantised already ({stored.name}); leave quantize unset",
    )
    return methods()[quantize]

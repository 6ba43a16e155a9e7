"""The formats of linear modules' weights. Each file here that defines a `METHOD` adds one."""

from functools import cache
from typing import Any

from redraft.errors import require
from redraft.quantization.method import LinearMethod
from redraft.quantization.unquantized import UNQUANTIZED
from redraft.utils.modules import defined_in


@cache
def methods() -> dict[str, LinearMethod]:
    return {method.name: method for method in defined_in(__name__, "METHOD")}


def stored_method(raw: dict[str, Any]) -> LinearMethod:
    """The format of the checkpoint whose config.json this is."""
    if not (settings := raw.get("quantization_config")):
        return UNQUANTIZED
    name = settings.get("quant_method") if isinstance(settings, dict) else None
    readers = [reader for method in methods().values() if name and (reader := method.reader_of(settings))]
    require(
        readers,
        f"the checkpoint is quantised ({name or 'in an unnamed format'}), and that format cannot be read; "
        "use the unquantised checkpoint, with quantize to shrink it as it loads",
    )
    return readers[0]


def choose_method(stored: LinearMethod, quantize: str | None) -> LinearMethod:
    if quantize is None:
        return stored
    require(
        not stored.prequantized, f"the checkpoint is quantised already ({stored.name}); leave quantize unset"
    )
    return methods()[quantize]

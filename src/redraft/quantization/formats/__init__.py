"""The formats that quantised checkpoints come in. Each file here that defines a `FORMAT` adds one."""

from redraft.errors import RedraftError, require
from redraft.quantization.formats.format import CheckpointFormat
from redraft.utils.modules import defined_in

REMEDY = "use the unquantised checkpoint, with quantize to shrink it as it loads"


def read_format(settings: object) -> CheckpointFormat:
    """From config.json's `quantization_config`."""
    formats = {each.name: each for each in defined_in(__name__, "FORMAT")}
    name = settings.get("quant_method") if isinstance(settings, dict) else None
    described = f"the checkpoint is quantised ({name or 'in an unnamed format'})"
    require(str(name).lower() in formats, f"{described}, and that format cannot be read; {REMEDY}")
    try:
        return formats[str(name).lower()].configured(settings)
    except (AttributeError, KeyError, TypeError):
        raise RedraftError(f"{described}, but its quantization_config is incomplete; restore it") from None
    except NotImplementedError as variant:
        raise RedraftError(f"{described} with {variant}, which cannot be read; {REMEDY}") from None

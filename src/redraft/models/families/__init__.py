"""The published checkpoint families. Each file here that defines a `FAMILY` adds one."""

from redraft.errors import require
from redraft.models.families.family import Family
from redraft.models.families.standard import Json, Names
from redraft.utils.modules import defined_in

__all__ = ["FAMILIES", "Family", "Json", "Names", "family_of"]

_ALL: list[Family] = defined_in(__name__, "FAMILY")
FAMILIES = {model_type: family for family in _ALL for model_type in family.model_types}


def family_of(raw: Json) -> Family:
    """From config.json."""
    if claiming := [family for family in _ALL if family.claims(raw)]:
        return claiming[0]
    model_type = raw.get("model_type")
    require(
        isinstance(model_type, str) and model_type in FAMILIES,
        f"model_type {model_type!r} is not supported; use one of {', '.join(FAMILIES)}",
    )
    return FAMILIES[str(model_type)]

"""What a checkpoint's other files and its hub id say of the traits that config.json leaves out.

A folder's own name is no evidence, since anyone may choose it. Files are only searched, never run.
"""

import re
from pathlib import Path

from redraft.checkpoint.hub import cached_id
from redraft.models.families import Family, Json


def gather_evidence(folder: Path, family: Family, hub_id: str | None) -> Json:
    """ModelConfig traits, and perhaps a "decoder". The more specific source wins."""
    return family.evidence(folder) | _published(hub_id or _hub_id_in_path(folder), family)


def _hub_id_in_path(folder: Path) -> str:
    """ModelScope's cache keeps a model in owner/name, and spells the name's dots as ___."""
    folder = folder.resolve()
    return cached_id(folder) or f"{folder.parent.name}/{folder.name.replace('___', '.')}"


def _published(hub_id: str, family: Family) -> Json:
    matches = (facts for pattern, facts in family.published.items() if re.fullmatch(pattern, hub_id, re.I))
    return next(matches, {})

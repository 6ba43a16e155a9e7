"""Where each of the model's tensors lies in a published checkpoint."""

import re
from collections.abc import Container, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from redraft.models.families.standard import MERGED_EXPERT_NAMES, Names
from redraft.models.layers import ExpertLinear, Projection
from redraft.models.transformer import Transformer


class Piece(NamedTuple):
    """A published tensor, and the part of ours that it fills."""

    name: str
    region: tuple[int | slice, ...]
    part: tuple[slice, ...] = ()  # of the published tensor, if a shard needs less than all of it


def layout(model: Transformer, names: Names, stored: Container[str] = ()) -> dict[str, list[Piece]]:
    """Our tensor's name -> its pieces. Experts are as the family has them, unless `stored` differs."""
    return {
        key: _pieces(model, key, names, stored)
        for key in model.state_dict()
        if not (key == "head.weight" and model.config.tied)
    }


def published_tensors(
    model: Transformer, names: Names, state: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Views of the model's tensors, or of a `state` like its own, under their published names."""
    state = state or model.state_dict()
    return {
        piece.name: state[key][piece.region]
        for key, pieces in layout(model, names).items()
        for piece in pieces
    }


def _pieces(model: Transformer, key: str, names: Names, stored: Container[str]) -> list[Piece]:
    path, _, kind = key.rpartition(".")
    module = model.get_submodule(path)
    layer, pattern = re.findall(r"\d+", path), re.sub(r"\d+", "{}", path)

    def split(templates: tuple[str, ...]) -> list[tuple[str, slice]]:
        if len(templates) == 1:
            return [(templates[0], slice(None))]
        assert isinstance(module, Projection)
        templates = templates[: len(module.parts)]  # a layer whose keys are its values has no third
        bounds = pairwise(accumulate(module.parts, initial=0))
        return [(template, slice(*rows)) for template, rows in zip(templates, bounds, strict=True)]

    for whole in names.get(f"{pattern}.{kind}", ()):
        # Quantising tools take stacked experts apart, and leave some of them so without quantising them.
        if not isinstance(module, ExpertLinear) or not stored or whole.format(*layer) in stored:
            return [Piece(whole.format(*layer), (slice(None),))]
    if not isinstance(module, ExpertLinear):
        return [Piece(f"{name.format(*layer)}.{kind}", (rows,)) for name, rows in split(names[pattern])]
    for merged in MERGED_EXPERT_NAMES:
        if merged[pattern][0].format(*layer) in stored:
            return [Piece(name.format(*layer), (slice(None), rows)) for name, rows in split(merged[pattern])]
    return [
        Piece(f"{name.format(*layer, expert)}.{kind}", (expert, rows))
        for expert in range(module.weight_shape[0])
        for name, rows in split(names[pattern])
    ]

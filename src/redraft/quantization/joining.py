"""Fuses matrices that were quantised apart, such as q, k and v. Each row keeps its own scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redraft.kernels.quantization import Encoded, Quantized

Region = tuple[int | slice, ...]


def join(pieces: Sequence[tuple[Region, Encoded]], stacked: tuple[int, ...]) -> Encoded | None:
    """`stacked` is the whole's (rows,) or (experts, rows). None if no one kernel could multiply them."""
    if len({_form(encoded) for _, encoded in pieces}) > 1:
        return None
    first, order = pieces[0][1], None
    if first.column_order is not None and (order := _joined_order(pieces, stacked[:-1])) is None:
        return None
    if len(pieces) == 1 and first.weight.codes.shape[:-1] == stacked:
        return first._replace(weight=first.weight.map(Tensor.contiguous))
    row_axes = first.weight.codes.ndim - 1
    whole = first.weight.map(lambda part: part.new_empty(*stacked, *part.shape[row_axes:]))
    for region, encoded in pieces:
        for target, part in zip(whole, encoded.weight, strict=True):
            if target is not None and part is not None:
                target[region[: len(stacked)]] = part
    return Encoded(Quantized(*whole), first.rotated, order)


def _form(encoded: Encoded) -> tuple[object, ...]:
    row_axes = encoded.weight.codes.ndim - 1
    parts = [(part.dtype, part.shape[row_axes:]) for part in encoded.weight if part is not None]
    return encoded.rotated, encoded.column_order is None, *parts


def _joined_order(pieces: Sequence[tuple[Region, Encoded]], experts: tuple[int, ...]) -> Tensor | None:
    """Each expert may have its own, but the pieces of one matrix share their input."""
    orders = [(region[: len(experts)], order) for region, (_, _, order) in pieces if order is not None]
    whole = torch.empty(*experts, len(orders[0][1]), dtype=torch.int32)
    for expert, order in orders:
        whole[expert] = order
    return whole if all(whole[expert].eq(order).all() for expert, order in orders) else None

"""What some families need to know of a fed position, besides its token and its place."""

from typing import Any, NamedTuple

from torch import Tensor


class Roles(NamedTuple):
    """Each field has a row for each position. None is the same as zeros."""

    open: Tensor | None = None  # [positions, 1]: 1 in the block being filled, and 0 in finished text
    adapted: Tensor | None = None  # [positions, 1]: 1 where the draft adapter acts
    soft_embeddings: Tensor | None = None  # [positions, hidden]: of the previous step's prediction
    routing_blocks: Tensor | None = None  # [positions]: numbered from 0. The transformer fills this in

    def select(self, rows: Any) -> "Roles":
        return Roles(*(None if each is None else each[rows] for each in self))


NO_ROLES = Roles()

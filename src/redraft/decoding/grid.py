from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Positions = TypeVar("Positions", int, NDArray[np.int64])


class BlockGrid(NamedTuple):
    """Blocks of `size` positions, one of which starts at `origin`. The first may be short."""

    size: int
    origin: int

    def end(self, position: Positions) -> Positions:
        """One past the last position of the block that holds `position`."""
        return position + (self.origin - position - 1) % self.size + 1

    def start(self, position: int) -> int:
        return max(self.end(position) - self.size, 0)


CAUSAL = BlockGrid(1, 0)

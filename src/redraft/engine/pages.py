"""Hands out the KV pool's pages, and counts who holds each. It touches no tensors."""

import heapq
from collections.abc import Sequence

import numpy as np

from redraft.decoding.canvas import Ints
from redraft.kernels import PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def slots_at(pages: Sequence[int] | Ints, positions: Ints) -> Ints:
    """Position p lies in slot p % PAGE of the holder's page number p // PAGE."""
    return np.asarray(pages, np.int64)[positions // PAGE] * PAGE + positions % PAGE


class PageAllocator:
    """The lowest free page goes first. On a CPU, pages that were never needed therefore take no memory."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: dict[int, int] = {}
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.free
        pages = []
        for _ in range(count):
            pages.append(heapq.heappop(self._returned) if self._returned else len(self._holders))
            self._holders[pages[-1]] = 1
        return pages

    def share(self, pages: Sequence[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return list(pages)

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                heapq.heappush(self._returned, page)

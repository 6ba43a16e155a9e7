"""Who runs next, and in which pages of the KV pool. It touches no tensors."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from redraft.decoding.canvas import Ints
from redraft.decoding.spans import Span
from redraft.engine.pages import PageAllocator, pages_for, slots_at
from redraft.engine.prefix_cache import Prefix, PrefixCache
from redraft.engine.request import Request
from redraft.errors import require
from redraft.kernels import PAGE


class Scheduler:
    """A request gets pages as its text grows. When they run out, the latest to arrive is pre-empted.

    It keeps its text, waits for room, and has its keys and values computed again.
    """

    def __init__(
        self,
        kv_tokens: int,
        max_batch: int,
        step_tokens: int,
        cached_prefixes: int,
        copy_slots: Callable[[Ints, Ints], None],
    ) -> None:
        self.kv_tokens, self.max_batch, self.step_tokens = kv_tokens, max_batch, step_tokens
        self.pages, self.copy_slots = PageAllocator(pages_for(kv_tokens)), copy_slots
        self.prefixes = PrefixCache(self.pages, cached_prefixes, kv_tokens // 2)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # in order of arrival
        self.preemptions = 0
        self._next_turn = 0

    @property
    def free_tokens(self) -> int:
        """Cached prefixes count as free: they give way to any request."""
        return max(
            self.kv_tokens - PAGE * len({page for request in self.running for page in request.pages}), 0
        )

    def check_fits(self, length: int) -> None:
        require(
            length <= self.kv_tokens,
            f"this request needs KV memory for {length} tokens, and there is room for {self.kv_tokens}; "
            "lower max_tokens or raise kv_tokens",
        )

    def add(self, request: Request) -> None:
        self.check_fits(request.canvas.length)
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            if not request.error:
                self.prefixes.keep(Prefix.of(request))
            self.pages.release(request.pages)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> list[tuple[Request, Span]]:
        self._grow()
        self._admit()
        batch: list[tuple[Request, Span]] = []
        tokens, first = 0, self._next_turn % max(len(self.running), 1)
        for request in self.running[first:] + self.running[:first]:
            if not request.forwards and request.shares_prefixes and self.prefixes.max_entries:
                self._reuse_prefix(request)
            span = request.next_span()
            tokens += span.stop - span.start
            if batch and tokens > self.step_tokens:
                break
            batch.append((request, span))
        # Whoever did not fit goes first next time.
        self._next_turn = 0 if len(batch) == len(self.running) else first + len(batch)
        return batch

    def preempt_all(self) -> None:
        """For when the pool's contents are lost."""
        self.prefixes.clear()
        while self.running:
            self._preempt_latest()

    def _grow(self) -> None:
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                self._preempt_latest()

    def _admit(self) -> None:
        """In order of arrival, so that short requests cannot starve a long one."""
        while self.waiting and len(self.running) < self.max_batch and self._reserve(self.waiting[0]):
            request = self.waiting.popleft()
            request.started = request.started or time.perf_counter()
            self.running.append(request)

    def _reserve(self, request: Request) -> bool:
        missing = min(pages_for(request.slots_needed()), self.pages.count) - len(request.pages)
        if missing <= 0:
            return True
        while missing > self.pages.free and self.prefixes.entries:
            self.prefixes.evict()
        if missing > self.pages.free:
            return False
        request.pages += self.pages.allocate(missing)
        return True

    def _preempt_latest(self) -> None:
        request = self.running.pop()
        self.pages.release(request.pages)
        request.forget_kv()
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _reuse_prefix(self, request: Request) -> None:
        """As late as possible, when others that arrived with it may have done the work.

        Whole pages are shared. The last, which both would go on to write, is copied.
        """
        source, length = self.prefixes.longest_match(request, self.running)
        if length <= request.canvas.unchanged:
            return
        whole = length // PAGE
        shared = self.pages.share(source[:whole])
        self.pages.release(request.pages[:whole])
        request.pages[:whole] = shared
        if len(rest := np.arange(whole * PAGE, length)):
            self.copy_slots(slots_at(source, rest), slots_at(request.pages, rest))
        request.canvas.unchanged = request.cached_tokens = length

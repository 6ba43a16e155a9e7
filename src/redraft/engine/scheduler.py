"""Who runs next, and in which slots of the KV pool. It touches no tensors."""

import time
from collections import deque
from collections.abc import Callable

from redraft.decoding.spans import Span
from redraft.engine.prefixes import Prefix, PrefixCache
from redraft.engine.request import Request
from redraft.errors import require


class Scheduler:
    """A request gets the KV slots for its whole canvas when it starts, so none is ever evicted."""

    def __init__(
        self,
        kv_tokens: int,
        max_batch: int,
        step_tokens: int,
        prefixes: PrefixCache,
        copy_slots: Callable[[range, int], None],
    ) -> None:
        self.kv_tokens, self.max_batch, self.step_tokens = kv_tokens, max_batch, step_tokens
        self.prefixes, self.copy_slots = prefixes, copy_slots
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    @property
    def free_tokens(self) -> int:
        """Cached prefixes count as free: they give way to any request."""
        return self.kv_tokens - sum(len(request.slots) for request in self.running)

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
        if request.slots:
            self.running.remove(request)
            if not request.error:
                self.prefixes.keep(Prefix.of(request))
            request.slots = range(0)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> list[tuple[Request, Span]]:
        self._admit()
        batch: list[tuple[Request, Span]] = []
        tokens = 0
        for request in self.running:
            if not request.forwards and request.cache != "none" and self.prefixes.max_entries:
                self._reuse_prefix(request)
            span = request.next_span()
            tokens += span.stop - span.start
            if batch and tokens > self.step_tokens:
                break
            batch.append((request, span))
        # Whoever did not fit goes first next time.
        self.running = self.running[len(batch) :] + self.running[: len(batch)]
        return batch

    def _reuse_prefix(self, request: Request) -> None:
        """As late as possible, when others that arrived with it may have done the work."""
        source = self.prefixes.longest_match(request.canvas, self.running)
        if len(source) > request.cached_tokens:
            self.copy_slots(source, request.slots.start)
            request.canvas.unchanged = request.cached_tokens = len(source)

    def _admit(self) -> None:
        """In order of arrival, so that short requests cannot starve a long one."""
        while self.waiting and len(self.running) < self.max_batch:
            length, busy = self.waiting[0].canvas.length, [request.slots for request in self.running]
            if not self._first_gap(length, busy):
                return
            while not (
                slots := self._first_gap(length, busy + [each.slots for each in self.prefixes.entries])
            ):
                self.prefixes.evict()
            request = self.waiting.popleft()
            request.slots, request.started = slots, time.perf_counter()
            self.running.append(request)

    def _first_gap(self, length: int, taken: list[range]) -> range | None:
        start = 0
        for slots in sorted(taken, key=lambda slots: slots.start):
            if slots.start - start >= length:
                break
            start = slots.stop
        return range(start, start + length) if start + length <= self.kv_tokens else None

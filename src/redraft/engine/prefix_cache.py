"""Finds keys and values that some request has already computed. Only block-causal ones are exact."""

from redraft.decoding.canvas import Ints
from redraft.decoding.grid import BlockGrid
from redraft.engine.pages import PageAllocator, pages_for
from redraft.engine.request import Request


class Prefix:
    """Finished blocks from the start of a text, and the pages that hold their keys and values."""

    def __init__(self, tokens: Ints, grid: BlockGrid, pages: list[int]) -> None:
        self.tokens, self.grid, self.pages = tokens, grid, pages
        # Most prefixes differ in their first block, which is far quicker to find this way.
        self.opening = grid.size, grid.end(0), tokens[: grid.end(0)].tobytes()

    @classmethod
    def of(cls, request: Request) -> "Prefix":
        """Only what is both final and as the model last saw it: no soft token, and none that may change."""
        canvas, grid = request.canvas, request.kv_grid
        length = grid.start(min(canvas.final, canvas.unchanged))
        return cls(canvas.tokens[:length], grid, request.pages[: pages_for(length)])

    def shared_with(self, other: "Prefix") -> int:
        """The length of the whole blocks that both start with."""
        if self.opening != other.opening:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = (self.tokens[:length] != other.tokens[:length]).nonzero()[0]
        return self.grid.start(int(differing[0]) if len(differing) else length)


class PrefixCache:
    """What finished requests left in the KV pool, least recently used first."""

    def __init__(self, pages: PageAllocator, max_entries: int, max_tokens: int) -> None:
        self.pages, self.max_entries, self.max_tokens = pages, max_entries, max_tokens
        self.entries: list[Prefix] = []

    def keep(self, prefix: Prefix) -> None:
        if not 0 < len(prefix.tokens) <= self.max_tokens:
            return
        self.pages.share(prefix.pages)
        # Each turn of a chat covers the one before.
        for covered in [old for old in self.entries if old.shared_with(prefix) == len(old.tokens)]:
            self.evict(self.entries.index(covered))
        self.entries.append(prefix)
        while (
            len(self.entries) > self.max_entries or sum(len(e.tokens) for e in self.entries) > self.max_tokens
        ):
            self.evict()

    def clear(self) -> None:
        while self.entries:
            self.evict()

    def evict(self, index: int = 0) -> None:
        self.pages.release(self.entries.pop(index).pages)

    def longest_match(self, request: Request, running: list[Request]) -> tuple[list[int], int]:
        """Pages that hold the start of this request's prompt, and how many of its tokens."""
        candidates = self.entries + [Prefix.of(other) for other in running if other.canvas.unchanged]
        prompt = Prefix(request.canvas.tokens[: request.canvas.prompt_length], request.kv_grid, [])
        lengths = [candidate.shared_with(prompt) for candidate in candidates]
        if not any(lengths):
            return [], 0
        best = lengths.index(max(lengths))
        if best < len(self.entries):
            self.entries.append(self.entries.pop(best))
        return candidates[best].pages, lengths[best]

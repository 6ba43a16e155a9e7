"""Finds keys and values that some request has already computed. Only block-causal ones are exact."""

from redraft.decoding.canvas import Canvas, Ints
from redraft.engine.request import Request
from redraft.grid import BlockGrid


class Prefix:
    """Finished blocks from the start of a text, and the slots that hold their keys and values."""

    def __init__(self, tokens: Ints, grid: BlockGrid, slots: range) -> None:
        self.tokens, self.grid, self.slots = tokens, grid, slots
        # Most prefixes differ in their first block, which is far quicker to find this way.
        self.opening = grid.size, grid.end(0), tokens[: grid.end(0)].tobytes()

    @classmethod
    def of(cls, request: Request) -> "Prefix":
        """Only what is both final and as the model last saw it: no soft token, and none that may change."""
        canvas = request.canvas
        length = canvas.grid.start(min(canvas.final, canvas.unchanged))
        return cls(canvas.tokens[:length], canvas.grid, request.slots[:length])

    def shared_with(self, other: "Prefix") -> int:
        """The length of the whole blocks that both start with."""
        if self.opening != other.opening:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = (self.tokens[:length] != other.tokens[:length]).nonzero()[0]
        return self.grid.start(int(differing[0]) if len(differing) else length)


class PrefixCache:
    """What finished requests left in the KV pool, least recently used first."""

    def __init__(self, max_entries: int, max_tokens: int) -> None:
        self.max_entries, self.max_tokens = max_entries, max_tokens
        self.entries: list[Prefix] = []

    def keep(self, prefix: Prefix) -> None:
        if not 0 < len(prefix.tokens) <= self.max_tokens:
            return
        # Each turn of a chat covers the one before.
        self.entries = [old for old in self.entries if old.shared_with(prefix) < len(old.tokens)]
        self.entries.append(prefix)
        while (
            len(self.entries) > self.max_entries or sum(len(e.tokens) for e in self.entries) > self.max_tokens
        ):
            self.evict()

    def evict(self) -> None:
        del self.entries[0]

    def longest_match(self, canvas: Canvas, running: list[Request]) -> range:
        """The slots to copy to the start of this canvas's own."""
        candidates = self.entries + [Prefix.of(request) for request in running if request.forwards]
        prompt = Prefix(canvas.tokens[: canvas.prompt_length], canvas.grid, range(0))
        lengths = [candidate.shared_with(prompt) for candidate in candidates]
        if not any(lengths):
            return range(0)
        best = lengths.index(max(lengths))
        if best < len(self.entries):
            self.entries.append(self.entries.pop(best))
        return candidates[best].slots[: lengths[best]]

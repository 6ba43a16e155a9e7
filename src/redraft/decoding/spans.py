"""Cache policies. A policy is the span of the canvas that the next forward recomputes."""

from typing import Literal, NamedTuple

import numpy as np

from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.decoder import Read
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.tree import DraftTree

Cache = Literal["none", "prefix", "dual", "features"]
PREFILL_TOKENS = 2048


class Span(NamedTuple):
    """The positions fed to one forward, which writes their keys and values."""

    start: int
    stop: int
    visible: Ints  # each fed position attends to the positions below this
    rows: Ints  # the fed positions whose outputs are scored; none in a prefill
    tree: DraftTree | None = None  # its nodes are the last of the fed positions
    grid: BlockGrid | None = None  # the blocks that attend as one; None makes the whole span one block
    open_from: int | None = None  # the positions from here on are one block, whatever the grid

    def ancestors(self) -> Ints:
        """For each fed position, the keys from `visible` on that it attends to as well, as bits."""
        bits = np.zeros(self.stop - self.start, np.int64)
        if self.tree:
            bits[-len(self.tree) :] = self.tree.ancestors
        return bits

    def positions(self) -> Ints:
        """Where in the text each fed position stands. A draft's node stands at its depth below the root."""
        positions = np.arange(self.start, self.stop)
        if self.tree:
            positions[-len(self.tree) :] = self.rows[0] + np.array(self.tree.depths)
        return positions

    def block_starts(self) -> Ints:
        """Where each fed position's block starts. A sliding window reaches back from there."""
        positions = self.positions()
        if not self.grid:
            return np.full_like(positions, self.start)
        starts = np.maximum(self.grid.end(positions) - self.grid.size, 0)
        return starts if self.open_from is None else np.minimum(starts, self.open_from)


def block_causal_span(
    canvas: Canvas, read: Read, cache: Cache, shift: bool, whole_blocks: bool = False
) -> Span:
    """From the first block whose input has changed, which is exact.

    So the prompt, or a finished block's final tokens, ride along with the next block's first forward,
    and a rollback needs no invalidation of its own. `whole_blocks` is for routers that see a block at once.
    """
    grid, rows = CAUSAL if read.attention else canvas.grid, _rows(read, shift)
    start = 0 if cache == "none" else min(grid.start(canvas.unchanged), int(rows[0]))
    start = grid.start(start) if whole_blocks else start
    stop, open_from = min(grid.end(int(rows[-1])), canvas.length), None
    if read.attention == "open":
        start, stop, open_from = min(start, read.window.start), read.window.stop, read.window.start
    prefill_stop = grid.end(start + PREFILL_TOKENS - 1)
    if cache != "none" and prefill_stop <= min(rows[0], open_from or stop):
        stop, rows, open_from = prefill_stop, rows[:0], None
    visible = np.minimum(grid.end(np.arange(start, stop)), stop)
    if open_from is not None:
        visible[open_from - start :] = stop
    return Span(start, stop, visible, rows, None, grid, open_from)


def sub_block_span(canvas: Canvas, read: Read, shift: bool) -> Span | None:
    """Fast-dLLM v2's dual cache: the sub-block attends to the rest of its block as that was last computed.

    While the sub-block's first position is a mask, the whole block must be fed instead.
    """
    part = read.sub_block
    if not part or canvas.masked[part.start]:
        return None
    visible = np.full(len(part), min(canvas.grid.end(part.start), canvas.length))
    return Span(part.start, part.stop, visible, _rows(read, shift), None, canvas.grid)


def with_tree(span: Span, tree: DraftTree) -> Span:
    """Draft tokens follow the root, each in a slot of its own, and see the text and their own branch."""
    stop = span.stop + len(tree)
    visible = np.concatenate([span.visible, np.full(len(tree), span.stop)])
    return Span(span.start, stop, visible, np.arange(span.stop - 1, stop), tree, span.grid)


def bidirectional_span(canvas: Canvas, read: Read, cache: Cache, shift: bool, refresh: bool) -> Span:
    """Everything when the window has moved; in between, Fast-dLLM's approximations."""
    rows = _rows(read, shift)
    start, stop = 0, canvas.length
    if cache in ("prefix", "dual") and not refresh:
        start = min(read.window.start, int(rows[0]))
        stop = read.window.stop if cache == "dual" else canvas.length
    return Span(start, stop, np.full(stop - start, canvas.length), rows, None, BlockGrid(canvas.length, 0))


def _rows(read: Read, shift: bool) -> Ints:
    return read.positions - 1 if (shift if read.shift is None else read.shift) else read.positions

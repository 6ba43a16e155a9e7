"""How much drafting pays, from the measured cost of a row. It touches no tensors."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.spans import Span, with_tree
from redraft.decoding.tree import MOST_NODES
from redraft.engine.request import Request

# No device of the kind multiplies more rows than this in the time that it takes to read the weights.
MOST_FREE_ROWS = {"cpu": 32, "mps": 64, "cuda": 512}
UNHIDDEN_SHARE = 0.2  # of a row's time, such as its attention, which reading the weights never hides
RANKS = np.arange(MOST_NODES + 1)


class Roofline:
    """A forward takes the time to read the weights or the time to multiply its rows, whichever is longer.

    Both are the least that has been seen, since a disturbance only ever adds time.
    """

    def __init__(self, most_free_rows: int) -> None:
        self.most_free_rows = most_free_rows
        self.fastest = self.per_row = math.inf

    def observe(self, rows: int, seconds: float) -> None:
        self.fastest, self.per_row = min(self.fastest, seconds), min(self.per_row, seconds / rows)

    @property
    def free_rows(self) -> float:
        return min(self.fastest / self.per_row, self.most_free_rows)

    def seconds(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        rounded_maximum = np.cbrt(self.free_rows**3 + rows**3.0)
        return self.per_row * (rounded_maximum + UNHIDDEN_SHARE * rows)


class DraftBudget:
    def __init__(self, device_type: str) -> None:
        self.target, self.drafter = (Roofline(MOST_FREE_ROWS[device_type]) for _ in range(2))
        # The usual chance of a tree's nodes, by rank, from copying alone and with the drafter.
        self.usual_chances = {False: 0.3 / RANKS[1:], True: 0.7 / RANKS[1:]}
        self.rounds = 0

    @property
    def probing(self) -> bool:
        """Now and then, ever more seldom, it drafts regardless, or a slow start would never be corrected."""
        return self.rounds.bit_count() <= 1

    def free_rows_each(self, requests: int) -> float:
        """A request that runs alone slows no other, so only its own gain limits its drafts."""
        free_rows = self.target.most_free_rows if self.probing else self.target.free_rows
        return free_rows / requests if requests > 1 else math.inf

    def allows_drafter(self, requests: int, passes: int) -> bool:
        if self.probing or math.isinf(self.drafter.fastest):
            return True
        seconds = self.target.seconds(requests * (1 + RANKS))
        drafting = passes * max(self.drafter.fastest, self.drafter.per_row * requests)
        copied, drafted = (
            1 + np.cumulative_sum(each, include_initial=True) for each in self.usual_chances.values()
        )
        return (drafted / (seconds + drafting)).max() > (copied / seconds).max()

    def add_drafts(self, batch: list[tuple[Request, Span]]) -> list[tuple[Request, Span]]:
        """Gives the step the likeliest draft tokens of all its requests, as many as make it fastest."""
        trees = {request: tree for request, span in batch if len(span.rows) and (tree := request.read.tree)}
        if not trees:
            return batch
        counts = {request: len(tree) for request, tree in trees.items() if not request.decoder.adapts}
        if adaptive := [request for request in trees if request not in counts]:
            rows = sum(span.stop - span.start for _, span in batch) + sum(counts.values())
            offers = [np.array(trees[request].chances) for request in adaptive]
            counts |= zip(adaptive, self._share_out(offers, len(batch), rows), strict=True)
            self._remember(adaptive[0])
        return [
            (request, with_tree(span, trees[request].first(counts[request])) if counts.get(request) else span)
            for request, span in batch
        ]

    def _share_out(self, offers: Sequence[NDArray[np.float64]], certain: int, rows: int) -> list[int]:
        """`certain` is the step's tokens without drafts, and an offer what one request's nodes would add."""
        chances = np.concatenate(offers)
        order = np.argsort(-chances, kind="stable")
        if self.probing:
            taken = max(self.target.most_free_rows - rows, 0)
        else:
            tokens = certain + np.cumulative_sum(chances[order], include_initial=True)
            taken = int((tokens / self.target.seconds(rows + np.arange(len(tokens)))).argmax())
        owners = np.repeat(np.arange(len(offers)), [len(offer) for offer in offers])
        return np.bincount(owners[order[:taken]], minlength=len(offers)).tolist()

    def _remember(self, request: Request) -> None:
        assert request.read.tree
        usual, chances = self.usual_chances[request.drafter_helped], request.read.tree.chances
        usual *= 0.98
        usual[: len(chances)] += 0.02 * np.nan_to_num(chances)

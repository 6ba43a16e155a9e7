import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.constraint import Constraint
from redraft.decoding.grid import BlockGrid
from redraft.decoding.traits import ModelTraits

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


class Canvas:
    """One request's text in the making: the prompt, positions that start out masked, and perhaps a suffix.

    A position's input is (token, belief): belief 1 is a hard token, 0 is the mask. Whether a position is
    open is `masked`'s to say, never its token's, so a prompt may well contain the mask token.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        length: int,
        grid: BlockGrid,
        mask_id: int,
        stop_ids: Collection[int] = (),
        seed: int = 0,
        anchored: bool = False,
        suffix: Sequence[int] = (),
        constraint: Constraint | None = None,
        model: ModelTraits | None = None,
        max_tokens: int | None = None,
        temperature: float = 0.0,
    ) -> None:
        self.prompt_length, self.length, self.grid = len(prompt), length, grid
        self.answer_end = length - len(suffix)
        self.limit = len(prompt) + max_tokens if max_tokens else self.answer_end  # the answer is cut here
        self.model, self.temperature = model or ModelTraits(), temperature
        self.mask_id, self.stop_ids, self.seed = mask_id, frozenset(stop_ids), seed
        self.anchored = anchored  # see `Decoder.anchor`
        self.constraint = constraint
        self.start = len(prompt)  # where the decoder's work begins, which a constraint may move on

        self.tokens: Ints = np.full(length, mask_id, np.int64)
        self.tokens[: len(prompt)] = prompt
        self.tokens[self.answer_end :] = suffix
        self.masked = np.zeros(length, bool)
        self.masked[len(prompt) : self.answer_end] = True
        self.inputs = self.tokens.copy()
        self.beliefs: Floats = (~self.masked).astype(np.float32)
        self.confidence = self.beliefs.copy()  # at each position's latest commit
        self.remasks: Ints = np.zeros(length, np.int64)

        self.unchanged = 0  # inputs below this are as the model last saw them, so their KV is valid
        self.final = len(prompt)  # tokens below this are beyond any revision or rollback
        self.fallbacks = self.rollbacks = 0

        self.free_rows = math.inf  # the engine's word on how many positions a forward can feed at no cost
        # Of the latest step's draft tree: the nodes confirmed, and the best guess that was refused.
        self.path: list[int] = []
        self.rejected: list[int] = []

    @property
    def accepted(self) -> int:
        return len(self.path)

    @property
    def last_row(self) -> int:
        """The row of the latest prediction that chose the last token."""
        return self.path[-1] + 1 if self.path else 0

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def block_at(self, position: int) -> range:
        """The block that holds `position`, less whatever lies before `start`."""
        position = max(position, self.start)
        return range(
            max(self.grid.start(position), self.start), min(self.grid.end(position), self.answer_end)
        )

    def window_from(self, position: int) -> range:
        """A block's length of positions, on the grid or off it."""
        return range(position, min(position + self.grid.size, self.answer_end))

    def takes_seed(self, position: int) -> bool:
        """For a window that starts here. After causal text, any window is a block of its own."""
        return self.model.seeded and (self.model.causal_context or self.grid.start(position) == position)

    def blocks_back(self, block: range, count: int) -> int:
        """The start of the generated block that lies `count` before `block`, or of the first."""
        return max(self.grid.start(block.start) - count * self.grid.size, self.start)

    def masks_in(self, window: range) -> Ints:
        return self.masked[window.start : window.stop].nonzero()[0] + window.start

    def holds_stop(self, window: range) -> bool:
        return not self.stop_ids.isdisjoint(self.tokens[window.start : window.stop].tolist())

    def commit(
        self, positions: Ints, tokens: Ints, confidence: Floats, shown: tuple[Ints, Floats] | None = None
    ) -> None:
        """`shown` are the tokens and beliefs that the model is to see there, if not the tokens themselves."""
        self.tokens[positions] = tokens
        self.confidence[positions] = confidence
        self.masked[positions] = False
        self.show(positions, *(shown or (tokens, 1)))

    def accept(self, path: list[int], tokens: Ints, confidence: Floats) -> None:
        """Appends a draft's confirmed tokens, whose KV the engine keeps, and the model's own next one."""
        start, self.path = self.final, path
        self.final += len(tokens)
        self.commit(np.arange(start, self.final), tokens, confidence)
        self.unchanged = self.final - 1

    def append_forced(self, tokens: list[int]) -> None:
        """Adds to the final text the tokens that a constraint leaves no choice about."""
        if tokens:
            positions = np.arange(self.final, self.final + len(tokens))
            self.commit(positions, np.array(tokens), np.ones(len(tokens), np.float32))
            self.final += len(tokens)

    def append_forced_opening(self) -> None:
        if self.constraint:
            self.append_forced(self.constraint.opening(self.limit - self.final))

    def remask(self, positions: Ints) -> None:
        """`withdraw`, and sampling draws afresh there."""
        self.withdraw(positions)
        self.remasks[positions] += 1

    def withdraw(self, positions: Ints) -> None:
        self.tokens[positions] = self.mask_id
        self.confidence[positions] = 0
        self.masked[positions] = True
        self.show(positions, self.tokens[positions], 0)

    def show(self, positions: Ints, tokens: Ints, beliefs: Floats | float) -> None:
        """Sets what the next forward sees at `positions`, which ascend."""
        changed = positions[(self.inputs[positions] != tokens) | (self.beliefs[positions] != beliefs)]
        if len(changed):
            self.unchanged = min(self.unchanged, int(changed[0]))
        self.inputs[positions] = tokens
        self.beliefs[positions] = beliefs

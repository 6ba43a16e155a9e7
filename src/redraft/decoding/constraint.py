"""Where an answer stands in its grammar. llguidance does the parsing."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from redraft.errors import RedraftError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """Holds a run of valid tokens from the answer's start, which can be extended and rewound."""

    def __init__(self, matcher: "LLMatcher", end_ids: Collection[int], alters_samples: bool = False) -> None:
        self._matcher, self._end_ids = matcher, end_ids
        # Under top-k, top-p or min-p, ruling tokens out can change even a choice that was valid.
        self.alters_samples = alters_samples
        self.length = 0
        self.ended = False  # by an end token, which counts in `length` but is kept from the matcher

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def extend(self, tokens: list[int]) -> int:
        """Takes the valid run that `tokens` begin with, up to an end token, and returns its length."""
        if self.ended or not tokens:
            return 0
        text = next((at for at, token in enumerate(tokens) if token in self._end_ids), len(tokens))
        taken = self._matcher.try_consume_tokens(tokens[:text])
        if taken == text < len(tokens):
            self.ended = self._matcher.is_accepting() or bool(self._matcher.validate_tokens([tokens[text]]))
        self._check()
        self.length += taken + self.ended
        return taken + self.ended

    def append(self, token: int) -> None:
        """For a token that `allowed` offered."""
        if not self.extend([token]):
            raise RedraftError("no token of this model can continue the constraint; loosen it")

    def rewind(self, length: int) -> None:
        if length < self.length:
            self._matcher.rollback(self.length - length - self.ended)
            self.length, self.ended = length, False

    def allowed(self) -> bytes:
        """The tokens that may come next: a bit each, the lowest first."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def extend_by_forced(self, room: int) -> list[int]:
        """Takes and returns up to `room` tokens that the grammar leaves no choice about."""
        forced: list[int] = []
        while len(forced) < room and not self.ended:
            more = [min(self._end_ids)] if self.complete else self._matcher.compute_ff_tokens()
            if not (taken := self.extend(more[: room - len(forced)])):
                break
            forced += more[:taken]
        return forced

    def opening(self, room: int) -> list[int]:
        """The forced tokens that an answer begins with. Every request takes a step, so one is left for it."""
        forced = self.extend_by_forced(room)
        if self.ended or len(forced) == room:
            forced.pop()
            self.rewind(len(forced))
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RedraftError(f"the constraint cannot be followed further ({cause}); simplify it")

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from redraft.checkpoint.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Output:
    """Turns a request's final tokens into its answer, and ends it at a stop token, stop string or limit.

    Tokens are taken one at a time, so the answer does not depend on how many became final at once.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        stops: Sequence[str],
        limit: int,
        prompt: Sequence[int] = (),
    ) -> None:
        self.tokenizer, self.stop_ids, self.stops, self.limit = tokenizer, stop_ids, stops, limit
        self.prompt = prompt
        self._search = StopSearch(stops, tokenizer)
        self.token_ids: list[int] = []
        self.starts: list[int] = []  # where in the text each token begins
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.hit_stop_string = False
        self.stop_string: str | None = None  # which one
        self._continues = tokenizer.is_continued(prompt)
        # Bytes are held back until it is known which characters they make.
        self._held: list[int] = []
        self._reached = 0  # the length of the text, with the whole characters among those held

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.finish_reason:
                return
            if token in self.stop_ids:
                self._finish("stop")
                continue
            self._add(token)
            if len(self.token_ids) == self.limit and not self.finish_reason:
                self._finish("length")

    @property
    def settled(self) -> str:
        """The text, less any tail that may yet turn out to begin a stop string."""
        return self.text if self.finish_reason else self.text[: self._search.earliest_start(self.text)]

    @property
    def settled_tokens(self) -> int:
        """How many tokens begin in the settled text."""
        return len(self.token_ids) if self.finish_reason else bisect_left(self.starts, len(self.settled))

    def _add(self, token: int) -> None:
        self.token_ids.append(token)
        self.starts.append(self._reached)
        self._search.note(token, self._reached)
        if not self._held and (whole := self.tokenizer.whole_text(token, self._continues)):
            searched, self._continues = len(self.text), True
            self.text += whole
            self._reached = max(self._reached, len(self.text))
            self._cut_at_stop(self.text, searched)
        else:
            self._add_part(token)

    def _add_part(self, token: int) -> None:
        """For a token that has no text of its own, or that follows the beginning of a character."""
        if self.tokenizer.is_visible(token):
            self._held.append(token)
        piece = self.tokenizer.decode(self._held, self._continues)
        # With SentencePiece, one bad byte spoils the whole run of bytes that it is in.
        unfinished = not self._held or piece.endswith("\ufffd") or self.tokenizer.is_byte(self._held[-1])
        searched, text = len(self.text), self.text + (piece.rstrip("\ufffd") if unfinished else piece)
        self._reached = max(self._reached, len(text))
        if not unfinished:
            self.text, self._held, self._continues = text, [], True
        self._cut_at_stop(text, searched)

    def _finish(self, reason: FinishReason) -> None:
        searched, self.finish_reason = len(self.text), reason
        self.text += self.tokenizer.decode(self._held, self._continues)
        self._cut_at_stop(self.text, searched)

    def _cut_at_stop(self, text: str, searched: int) -> None:
        if self.stops and (found := self._search.find(text, searched)) is not None:
            self.text, self.stop_string = text[: found[0]], found[1]
            del self.token_ids[bisect_left(self.starts, found[0]) :]
            self.finish_reason, self.hit_stop_string = "stop", True


class StopSearch:
    """Finds stop strings in a growing text. They may name special tokens, which the text does not show."""

    def __init__(self, stops: Sequence[str], tokenizer: Tokenizer) -> None:
        self.stops, self.longest = stops, max(map(len, stops), default=0)
        self._named = {
            index: name for stop in stops for index, name in tokenizer.special.items() if name in stop
        }
        self._hidden: dict[int, str] = {}  # the named tokens that stand before each place in the text
        self._shown = set(stops)  # each stop as it can appear in the text
        for name in self._named.values():
            self._shown |= {stop.replace(name, "") for stop in self._shown}

    def note(self, token: int, place: int) -> None:
        if token in self._named:
            self._hidden[place] = self._hidden.get(place, "") + self._named[token]

    def find(self, text: str, searched: int) -> tuple[int, str] | None:
        """The first stop and where it begins, given that none ends within the first `searched` characters."""
        begin = max(searched - self.longest, 0)
        found = [(at, stop) for stop in self.stops if (at := text.find(stop, begin)) >= 0]
        if self._hidden:
            spelled, places = "", []
            for place in range(begin, len(text) + 1):
                piece = self._hidden.get(place, "") + text[place : place + 1]
                spelled += piece
                places += [place] * len(piece)
            found += [(places[at], stop) for stop in self.stops if (at := spelled.find(stop)) >= 0]
        return min(found, default=None)

    def earliest_start(self, text: str) -> int:
        """The first place at which a stop could still turn out to begin."""
        places = range(max(len(text) - self.longest, 0), len(text))
        return next(
            (at for at in places if any(stop.startswith(text[at:]) for stop in self._shown)), len(text)
        )

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from tokenizers.decoders import DecodeStream

from redraft.models.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Output:
    """Turns a request's final tokens into its answer, and ends it at a stop token, stop string or limit.

    Tokens are taken one at a time, so the answer does not depend on how many became final at once.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Collection[int], stops: Sequence[str], limit: int
    ) -> None:
        self.tokenizer, self.stop_ids, self.stops, self.limit = tokenizer, stop_ids, stops, limit
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.hit_stop_string = False
        self._stream = DecodeStream(skip_special_tokens=True)
        self.starts: list[int] = []  # where in the text each token begins

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.finish_reason:
                return
            if token in self.stop_ids:
                self._finish("stop")
                continue
            self.token_ids.append(token)
            self.starts.append(len(self.text))
            # The stream holds back the bytes of a character until it is whole.
            self._write(self._stream.step(self.tokenizer.backend, token) or "")
            if len(self.token_ids) == self.limit and not self.finish_reason:
                self._finish("length")

    @property
    def settled(self) -> str:
        """The text, less any tail that may yet turn out to begin a stop string."""
        if self.finish_reason or not self.stops:
            return self.text
        tails = range(max(len(self.text) - max(map(len, self.stops)), 0), len(self.text) + 1)
        return self.text[
            : next(i for i in tails if any(stop.startswith(self.text[i:]) for stop in self.stops))
        ]

    @property
    def settled_tokens(self) -> int:
        """How many tokens begin in the settled text."""
        return len(self.token_ids) if self.finish_reason else bisect_left(self.starts, len(self.settled))

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._write(self.tokenizer.decode(self.token_ids)[len(self.text) :])

    def _write(self, piece: str) -> None:
        searched = len(self.text)
        self.text += piece
        found = [at for stop in self.stops if (at := self.text.find(stop, max(searched - len(stop), 0))) >= 0]
        if found:
            self.text = self.text[: min(found)]
            del self.token_ids[bisect_left(self.starts, len(self.text)) :]
            self.finish_reason, self.hit_stop_string = "stop", True

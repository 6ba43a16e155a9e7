"""Holds any decoder to a grammar, which it need know nothing about.

The first open position is restricted to what the grammar allows, and predictions past the valid run of a
draft lose their confidence. If the decoder writes invalid text all the same, or the grammar forces what comes
next, the valid run becomes final, the rest is taken back, and the decoder starts again after it.
"""

import operator
from collections.abc import Generator
from itertools import takewhile
from typing import Any

import numpy as np

from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.constraint import Constraint
from redraft.decoding.decoder import Decoder, Prediction, Read, Steps, seed_read
from redraft.decoding.proposal import Guess


class ConstrainedDecoding:
    def __init__(self, decoder: Decoder, canvas: Canvas, constraint: Constraint) -> None:
        self.decoder, self.canvas, self.constraint = decoder, canvas, constraint
        self.valid: list[int] = []  # the tokens that the constraint holds
        self.final = canvas.final  # as of the latest check

    @property
    def valid_end(self) -> int:
        return self.canvas.prompt_length + self.constraint.length

    def steps(self) -> Steps:
        """Each round makes at least one more token final, so any decoder comes to an end."""
        canvas, constraint = self.canvas, self.constraint
        self._settle(constraint.opening(canvas.limit - canvas.final))
        while not constraint.ended and self._room():
            forced = [] if constraint.complete else (yield from self._follow_decoder())
            if not forced and self.valid_end == canvas.start:
                self._settle([])
                yield from self._decode_one_token()
            self._settle(forced + constraint.extend_by_forced(self._room()))

    def _follow_decoder(self) -> Generator[Read | Guess, Any, list[int]]:
        """Until it ends or the grammar must step in. Returns the forced tokens, if that is why."""
        decoding, answer = self.decoder.decode(self.canvas), None
        while True:
            try:
                asked = decoding.send(answer)
            except StopIteration:
                self._check_canvas()
                return []
            if not self._check_canvas():
                return []
            if answer is not None and (forced := self.constraint.extend_by_forced(self._room())):
                return forced
            if isinstance(asked, Read):
                prediction = yield self._restricted(asked)
                answer = prediction if asked.tree else self._screened(asked, prediction)
            else:
                answer = yield asked

    def _decode_one_token(self) -> Steps:
        canvas, at = self.canvas, self.valid_end
        read = seed_read(canvas, at) if canvas.takes_seed(at) else Read(canvas.block_at(at), np.array([at]))
        prediction = yield self._restricted(read)
        canvas.commit(read.positions, prediction.tokens, prediction.confidence)
        self.constraint.append(int(prediction.tokens[0]))

    def _check_canvas(self) -> bool:
        """Moves the constraint along the canvas's valid run. False if something must be taken back."""
        canvas, start = self.canvas, self.final
        # Neither a mask nor a token that was screened out has any confidence.
        doubted = np.flatnonzero(canvas.confidence[start : canvas.answer_end] == 0) + start
        run = canvas.tokens[start : doubted[0] if len(doubted) else canvas.answer_end].tolist()
        whole = self._move_to(start, run) == len(run)
        self.final = canvas.final = max(min(canvas.final, self.valid_end), start)
        return self.constraint.ended or (whole and bool(canvas.masked[doubted].all()))

    def _move_to(self, start: int, tokens: list[int]) -> int:
        """Has the constraint hold the valid run of `tokens`, placed at `start`. Returns its length."""
        offset = start - self.canvas.prompt_length
        same = sum(takewhile(bool, map(operator.eq, self.valid[offset:], tokens)))
        self.constraint.rewind(offset + same)
        taken = same + self.constraint.extend(tokens[same:])
        self.valid[offset:] = tokens[:taken]
        return taken

    def _restricted(self, read: Read) -> Read:
        entry = int(read.positions.searchsorted(self.valid_end))
        if self.constraint.ended or read.positions[entry : entry + 1].tolist() != [self.valid_end]:
            return read
        return read._replace(allowed={**(read.allowed or {}), entry: self.constraint.allowed()})

    def _screened(self, read: Read, prediction: Prediction) -> Prediction:
        """The draft is the canvas with the prediction written over it."""
        canvas, positions, start = self.canvas, read.positions, self.final
        draft = np.where(canvas.masked, -1, canvas.tokens)
        draft[positions] = prediction.tokens
        end = self._draft_end(draft[start : positions[-1] + 1])

        # A revision that breaks the grammar is dropped, with those after it, and the tokens there stay.
        staying = (positions >= end) & ~canvas.masked[positions]
        if not self.constraint.ended and staying.any():
            kept = positions[staying]
            draft[kept] = canvas.tokens[kept]
            end = self._draft_end(draft[start : positions[-1] + 1])
            prediction = prediction.overwritten(staying, canvas.tokens[kept], canvas.confidence[kept])

        if self.constraint.ended or end > positions[-1]:
            return prediction
        invalid = positions >= end
        return prediction.overwritten(invalid, prediction.tokens[invalid], 0)

    def _draft_end(self, draft: Ints) -> int:
        tokens = draft.tolist()
        return self.final + self._move_to(self.final, tokens[: tokens.index(-1)] if -1 in tokens else tokens)

    def _settle(self, forced: list[int]) -> None:
        """The constraint's run, which ends in `forced`, becomes final. All that follows it is taken back."""
        canvas, end = self.canvas, self.valid_end
        decoded = np.arange(self.final, end - len(forced))
        canvas.show(decoded, canvas.tokens[decoded], 1)  # a soft token would stay soft
        if len(rest := np.flatnonzero(~canvas.masked[end : canvas.answer_end]) + end):
            canvas.withdraw(rest)
        canvas.final = end - len(forced)
        canvas.append_forced(forced)
        self.valid[self.final - canvas.prompt_length :] = canvas.tokens[self.final : end].tolist()
        self.final = canvas.start = end

    def _room(self) -> int:
        return self.canvas.answer_end - self.valid_end

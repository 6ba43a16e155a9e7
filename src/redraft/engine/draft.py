"""A request's text while it is still being revised. Every view of a decoding is drawn from these drafts."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from redraft.checkpoint.tokenizer import Tokenizer
from redraft.decoding.trace import Step
from redraft.engine.output import Output
from redraft.engine.request import Request, Result

MASK_MARK = "░"
UNMATCHABLE = "\ud800"  # stands for a mask in a search, since no valid text holds it
LONGEST_CHARACTER = 4  # in bytes of UTF-8, and so in tokens

Ending = Literal["end_token", "stop_string", "length"]


class Pending(NamedTuple):
    """A position that may still change."""

    text: str | None  # None is a mask
    confidence: float
    revised: bool  # replaced or re-masked by the latest step


@dataclass(frozen=True)
class Draft:
    """The answer as it would read if nothing changed again, so it ends at an end token or a stop string."""

    text: str  # can no longer change
    pending: list[Pending]
    forwards: int
    result: Result | None
    ending: Ending | None = None  # None while the text is open-ended
    rejected: str = ""  # what a drafter guessed in the latest step, and the model did not confirm
    starts: Sequence[int] = ()  # where in `text` each of its tokens begins
    step: Step | None = None  # the latest
    prompt_length: int = 0  # a step's positions include the prompt

    def __str__(self) -> str:
        return self.text + "".join(MASK_MARK if each.text is None else each.text for each in self.pending)


def draft_of(request: Request, tokenizer: Tokenizer) -> Draft:
    output, step = request.output, request.latest_step
    if output.finish_reason:
        text, starts, pending = output.text, output.starts[: len(output.token_ids)], list[Pending]()
        ending: Ending | None = _final_ending(output)
    else:
        text, starts = _settled_tokens(output)
        pending, ending = _pending(request, len(starts), step, tokenizer)
    return Draft(
        text=text,
        pending=pending,
        forwards=request.forwards,
        result=request.result() if request.done else None,
        ending=ending,
        rejected="".join(filter(None, token_texts(step.rejected, tokenizer))) if step else "",
        starts=starts,
        step=step,
        prompt_length=request.canvas.prompt_length,
    )


def token_texts(tokens: Sequence[int | None], tokenizer: Tokenizer) -> list[str | None]:
    """Each token's text. A character that spans tokens goes to the last, and until it is whole, to none."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    texts: list[str | None] = []
    for token in tokens:
        if token is None:
            utf8.reset()
        texts.append(None if token is None else utf8.decode(tokenizer.token_bytes(token)))
    return texts


def _final_ending(output: Output) -> Ending:
    if output.finish_reason == "length":
        return "length"
    return "stop_string" if output.hit_stop_string else "end_token"


def _settled_tokens(output: Output) -> tuple[str, list[int]]:
    """The text and starts of the tokens that lie wholly in the settled text."""
    starts, end = output.starts, len(output.settled)
    if end < len(output.text):  # what may yet be a stop string can begin inside a token
        end = starts[bisect_right(starts, end) - 1]
    return output.text[:end], starts[: bisect_left(starts, end)]


def _pending(
    request: Request, settled: int, step: Step | None, tokenizer: Tokenizer
) -> tuple[list[Pending], Ending | None]:
    canvas, output = request.canvas, request.output
    # An autoregressive model has no masks: what it has not written is not there.
    reach = canvas.final if request.config.autoregressive else request.read.window.stop
    first, end = canvas.prompt_length + settled, min(reach, canvas.prompt_length + output.limit)
    lead_in = min(settled, LONGEST_CHARACTER - 1)  # a character may have begun in the settled tokens
    tokens = [None if canvas.masked[at] else int(canvas.tokens[at]) for at in range(first - lead_in, end)]
    texts, ending = _up_to_the_ending(tokens[lead_in:], token_texts(tokens, tokenizer)[lead_in:], output)
    revised = {*step.revised, *step.remasked} if step else set()
    pending = [
        Pending(text, float(canvas.confidence[at]), at in revised) for at, text in enumerate(texts, first)
    ]
    return pending, ending


def _up_to_the_ending(
    tokens: list[int | None], texts: list[str | None], output: Output
) -> tuple[list[str | None], Ending | None]:
    count = next((at for at, token in enumerate(tokens) if token in output.stop_ids), len(tokens))
    pieces = [UNMATCHABLE if text is None else text for text in texts[:count]]
    joined = "".join(pieces)
    if found := [at for stop in output.stops if (at := joined.find(stop)) >= 0]:
        cut, starts = min(found), accumulate(map(len, pieces), initial=0)
        kept = [
            text and text[: cut - start] for text, start in zip(texts, starts, strict=False) if start < cut
        ]
        return kept, "stop_string"
    return texts[:count], "end_token" if count < len(tokens) else None

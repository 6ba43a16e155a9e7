"""A request's text while it is still being revised."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from redraft.engine.request import Request, Result
from redraft.models.tokenizer import Tokenizer

MASK_MARK = "░"


class Pending(NamedTuple):
    """A position that may still change."""

    text: str | None  # None is a mask
    confidence: float
    revised: bool  # replaced or re-masked by the latest step


@dataclass(frozen=True)
class Draft:
    text: str  # can no longer change
    pending: list[Pending]
    forwards: int
    result: Result | None

    def __str__(self) -> str:
        return self.text + "".join(MASK_MARK if each.text is None else each.text for each in self.pending)


def draft_of(request: Request, tokenizer: Tokenizer) -> Draft:
    canvas, output = request.canvas, request.output
    revised = {*request.trace[-1].revised, *request.trace[-1].remasked} if request.trace else set()
    end = min(request.read.window.stop, canvas.prompt_length + output.limit)
    positions = range(end if output.finish_reason else canvas.final, end)
    texts = token_texts(
        [None if canvas.masked[at] else int(canvas.tokens[at]) for at in positions], tokenizer
    )
    pending = [
        Pending(text, float(canvas.confidence[at]), at in revised)
        for at, text in zip(positions, texts, strict=True)
    ]
    return Draft(output.settled, pending, request.forwards, request.result() if request.done else None)


def token_texts(tokens: Sequence[int | None], tokenizer: Tokenizer) -> list[str | None]:
    """Each token's text. A character that spans tokens goes to the first of them."""
    texts: list[str | None] = []
    run: list[int] = []
    for token in tokens:
        if token is not None and run and str(texts[-len(run)]).endswith("\ufffd"):
            texts[-len(run)] = tokenizer.decode([*run, token])
            texts.append("")
            run.append(token)
        else:
            run = [] if token is None else [token]
            texts.append(tokenizer.decode(run) if run else None)
    return texts

from dataclasses import dataclass
from typing import NamedTuple

from redraft.engine.request import Request, Result
from redraft.models.tokenizer import Tokenizer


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


def draft_of(request: Request, tokenizer: Tokenizer) -> Draft:
    canvas, output = request.canvas, request.output
    revised = {*request.trace[-1].revised, *request.trace[-1].remasked} if request.trace else set()
    end = min(request.read.window.stop, canvas.prompt_length + output.limit)
    pending = [
        Pending(
            None if canvas.masked[position] else tokenizer.decode([int(canvas.tokens[position])]),
            float(canvas.confidence[position]),
            position in revised,
        )
        for position in range(end if output.finish_reason else canvas.final, end)
    ]
    return Draft(output.settled, pending, request.forwards, request.result() if request.done else None)

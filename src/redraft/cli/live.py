"""Shows a draft being revised, in a terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from redraft.engine.draft import MASK_MARK, Draft
from redraft.engine.request import Result


class DraftView:
    def __init__(self) -> None:
        self.draft = Draft("", [], 0, None)

    def show(self, drafts: Iterator[Draft]) -> Result:
        """What is final stays on the screen, even if the user interrupts. A pipe gets only that."""
        try:
            self.draft = next(drafts)
            # A thread redraws at its own pace, so decoding never waits for the terminal.
            with Live(self, transient=True, refresh_per_second=20) if sys.stdout.isatty() else nullcontext():
                for self.draft in drafts:
                    pass
        finally:
            print(printable(self.draft.text) if sys.stdout.isatty() else self.draft.text, flush=True)
        assert self.draft.result
        if sys.stdout.isatty():
            Console(stderr=True).print(summary(self.draft.result), style="dim", highlight=False)
        return self.draft.result

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        draft = self.draft
        text = Text(printable(draft.text))
        for piece, confidence, revised in draft.pending:
            style = (
                "bold red"
                if revised
                else "dim"
                if piece is None
                else "cyan"
                if confidence >= 0.9
                else "yellow"
            )
            text.append(MASK_MARK if piece is None else printable(piece), style)
        text.append(printable(draft.rejected).replace("\n", "↵"), "dim strike")
        # The end of a long answer is where the action is.
        yield from text.wrap(console, options.max_width)[-max(console.height - 2, 1) :]


def summary(result: Result) -> str:
    tokens = len(result.token_ids)
    cut = ", cut off at max_tokens" if result.finish_reason == "length" else ""
    return (
        f"{tokens} tokens in {result.forwards} forwards: {tokens / result.forwards:.1f} a forward, "
        f"{tokens / result.seconds:,.0f} tokens/s{cut}"
    )


def printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r\n", "\n"))

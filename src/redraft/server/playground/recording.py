"""A decoding saved as one page."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template

from redraft.engine.draft import Draft
from redraft.engine.request import Result
from redraft.server.playground.frames import Frame, Framer

STATIC = Path(__file__).parent / "static"
FORMAT_VERSION = 2


class Recording:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.result: Result | None = None

    def follow(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """Passes the drafts on, and keeps a frame of each step."""
        framer, framed = Framer(), None
        for draft in drafts:
            if draft.step is not framed:  # a forward that only reads the prompt is no step
                self.frames.append(framer.frame(draft))
            framed, self.result = draft.step, draft.result
            yield draft

    def take(self, drafts: Iterable[Draft]) -> Result:
        """`follow`, when no one else needs the drafts."""
        [result] = [draft.result for draft in self.follow(drafts) if draft.result]
        return result

    def page(self, model: str, prompt: str, decoder: str) -> str:
        assert self.result, "the decoding has not finished"
        recording = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "prompt": prompt,
            "decoder": decoder,
            "frames": self.frames,
            "usage": {
                "completion_tokens": len(self.result.token_ids),
                "forwards": self.result.forwards,
                "seconds": self.result.seconds,
            },
        }
        page, style, pane, player = (
            (STATIC / name).read_text(encoding="utf-8")
            for name in ("trace.html", "viewer.css", "pane.js", "player.js")
        )
        # Without a "<", no text can close the element that holds it.
        return Template(page).substitute(
            style=style, viewer=pane + player, recording=json.dumps(recording).replace("<", r"\u003c")
        )

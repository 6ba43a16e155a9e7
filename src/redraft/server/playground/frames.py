"""Drafts in the form that the viewer takes."""

from itertools import pairwise
from typing import Any

from redraft.engine.draft import Draft

Frame = dict[str, Any]


class Framer:
    """Gives one answer's drafts as changes: a frame's `texts` replace everything from its `start` on.

    Positions count from the answer's start.
    """

    def __init__(self) -> None:
        self._settled = 0  # positions that earlier frames have given for good
        self._confidence: dict[int, float | None] = {}

    def frame(self, draft: Draft) -> Frame:
        step, offset = draft.step, draft.prompt_length
        assert step, "a frame shows a step"
        self._confidence.update(enumerate(step.confidence, step.start - offset))
        start, self._settled = min(self._settled, len(draft.starts)), len(draft.starts)
        bounds = [*draft.starts[start:], len(draft.text)]
        texts = [
            *(draft.text[begin:end] for begin, end in pairwise(bounds)),
            *(each.text for each in draft.pending),
        ]
        end = start + len(texts)
        confidence = map(self._confidence.get, range(start, end))
        return {
            "start": start,
            "texts": texts,
            "confidence": [None if each is None else round(each, 3) for each in confidence],
            "ending": draft.ending,
            "ends": [end] if draft.ending == "end_token" else [],
            "revised": [position - offset for position in step.revised],
            "remasked": [position - offset for position in step.remasked],
            "rollback": step.rollback,
            "accepted": [position - offset for position in step.committed[: step.accepted]],
            "rejected": {"text": draft.rejected, "tokens": len(step.rejected)},
        }

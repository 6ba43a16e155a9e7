from dataclasses import dataclass

import numpy as np

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Decoder, Read, Steps
from redraft.settings import check_range, check_types


@dataclass(frozen=True)
class Redraft(Decoder):
    name = "redraft"
    revises = True
    threshold: float = 0.5
    accept: float = 0.9
    window: int = 2
    open_at: float = 1.0
    failed: str = "keep"  # keep, mask, soft
    trust: bool = False
    hard: bool = False
    recovery: float | None = None
    stall: int = 0
    sensitivity: float = 2.0
    tail: bool = True
    keep: float | None = None

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "threshold accept", 0, 1)

    @property
    def reach(self) -> int:
        return int(self.stall > 0)

    def decode(self, canvas: Canvas) -> Steps:
        blocks = [canvas.block_at(canvas.prompt_length)]
        age, threshold, reopened = 0, self.threshold, 0
        while True:
            self.open(canvas, blocks)
            window = range(blocks[0].start, blocks[-1].stop)
            canvas.final = max(canvas.final, canvas.blocks_back(window, self.reach))
            active = np.arange(window.start, window.stop)
            prediction = yield Read(window, active)
            tokens, confidence, top_tokens, top_confidence, *_ = prediction
            changed = canvas.masked[active] | (tokens != canvas.tokens[active])
            revised = changed & ~canvas.masked[active]
            age += 1
            sound = True
            while blocks and (sound or self.trust):
                block = blocks[0]
                own = slice(block.start - window.start, block.stop - window.start)
                stops = [i for i, t in enumerate(tokens[own].tolist()) if t in canvas.stop_ids]
                said = slice(own.start, own.start + stops[0] + 1) if stops and self.tail else own
                if not (
                    top_confidence[said].min() >= self.accept
                    or not changed[said].any()
                    or age > canvas.grid.size
                ):
                    break
                canvas.commit(active[own], tokens[own], confidence[own])
                sound &= not changed[own].any()
                blocks.pop(0)
                age, threshold = 0, self.threshold
                if stops or block.stop == canvas.answer_end:
                    canvas.final = block.stop
                    return
            if not blocks:
                blocks.append(canvas.block_at(window.stop))
                continue
            if self.recovery is not None and revised.any():
                threshold = self.recovery
            first = blocks[0].start - window.start
            limit = len(active)  # predictions beyond this saw a context that has since changed
            if not sound:
                limit = first
            else:
                for block in blocks:
                    if changed[block.start - window.start : block.stop - window.start].any():
                        limit = block.stop - window.start
                        break
            if limit < len(active) and self.failed == "mask":
                canvas.remask(active[limit:])
                canvas.rollbacks += 1
                blocks[:] = [b for b in blocks if b.start < window.start + limit] or blocks[:1]
                if limit == first:
                    continue
            rest = np.arange(first, limit if self.failed == "mask" else len(active))
            masks = rest[canvas.masked[active[rest]]]
            run = np.logical_and.accumulate(confidence[masks] >= threshold)
            run[:1] = True
            shown = np.setdiff1d(rest, masks[~run])
            if self.keep is not None and limit < len(active):
                cut = limit + int(np.logical_and.accumulate(confidence[limit:] >= self.keep).sum())
                shown = shown[shown < limit]
                if len(shown) == limit - first:
                    shown = np.arange(first, cut)
                else:
                    cut = limit
                canvas.remask(active[cut:])
                blocks[:] = [b for b in blocks if b.start < window.start + cut] or blocks[:1]
            canvas.commit(active[shown], tokens[shown], confidence[shown])
            beliefs = top_confidence.copy()
            if self.failed == "soft":
                beliefs[limit:] **= self.sensitivity
            if self.hard:
                for block in blocks:
                    if not canvas.masked[block.start : block.stop].any():
                        beliefs[block.start - window.start : block.stop - window.start] = 1
            canvas.show(active[shown], top_tokens[shown], beliefs[shown])
            if self.stall and age >= self.stall and blocks[0].start > max(canvas.final, reopened):
                reopened = blocks[0].start
                blocks.insert(0, canvas.block_at(reopened - 1))
                back = np.array(blocks[0])
                canvas.show(back, canvas.tokens[back], canvas.confidence[back] ** self.sensitivity)
                canvas.rollbacks += 1

    def open(self, canvas: Canvas, blocks: list[range]) -> None:
        while len(blocks) < self.window and blocks[-1].stop < canvas.answer_end:
            last = blocks[-1]
            if canvas.holds_stop(range(blocks[0].start, last.stop)):
                return
            if 1 - len(canvas.masks_in(last)) / len(last) < self.open_at:
                return
            blocks.append(canvas.block_at(last.stop))

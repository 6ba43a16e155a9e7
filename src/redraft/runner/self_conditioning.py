"""Keeps each request's soft embeddings on the device, from one denoising step to the next."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

from torch import Tensor

from redraft.decoding.spans import Span
from redraft.engine.request import Request


class Conditioning(NamedTuple):
    """What one step does with soft embeddings. Requests go by number, since it is sent to other processes."""

    shown: dict[int, slice]  # by request, the fed positions that are shown its soft embeddings
    made: dict[int, slice]  # and the scored rows that give its new ones
    kept: frozenset[int]  # the requests that may still need theirs


class ConditionedRequests:
    """On the host."""

    def __init__(self) -> None:
        self._requests: WeakSet[Request] = WeakSet()

    def plan(self, batch: Sequence[tuple[Request, Span]]) -> Conditioning | None:
        if not batch[0][0].config.self_conditioning_width:
            return None
        shown, made, fed, scored = {}, {}, 0, 0
        for request, span in batch:
            fed, scored = fed + span.stop - span.start, scored + len(span.rows)
            if span.open_from is not None and len(span.rows):
                self._requests.add(request)
                made[id(request)] = slice(scored - len(span.rows), scored)
                if request.read.self_conditioned:
                    shown[id(request)] = slice(fed - (span.stop - span.open_from), fed)
        return Conditioning(shown, made, frozenset(id(each) for each in self._requests if not each.done))


class SoftEmbeddings:
    """On the device. They lie outside the KV pool, so that pre-emption does not change a request's text."""

    def __init__(self) -> None:
        self._held: dict[int, Tensor] = {}

    def show(self, conditioning: Conditioning, inputs: Tensor) -> Tensor:
        """Fills `inputs`, which is [fed positions, hidden]."""
        inputs.zero_()
        for request, positions in conditioning.shown.items():
            if request in self._held:  # ranks that were started again have none
                inputs[positions] = self._held[request]
        return inputs

    def keep(self, conditioning: Conditioning, outputs: Tensor) -> None:
        """`outputs` is [scored rows, hidden]."""
        made = {request: outputs[rows].clone() for request, rows in conditioning.made.items()}
        self._held = {each: held for each, held in (self._held | made).items() if each in conditioning.kept}

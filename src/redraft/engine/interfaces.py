"""What the engine asks of whatever runs the models."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from redraft.decoding.canvas import Ints
from redraft.decoding.decoder import Prediction
from redraft.decoding.proposal import Proposal
from redraft.decoding.spans import Span
from redraft.engine.request import Request

T = TypeVar("T")


class Executor(Protocol):
    """A `ModelRunner` in this process, or a `TensorParallelRunner` over several."""

    name: str
    device: Any
    kv_tokens: int

    def predict(self, batch: Sequence[tuple[Request, Span]]) -> list[Prediction]: ...

    def copy_slots(self, sources: Ints, targets: Ints) -> None: ...

    def apply(self, function: Callable[[Any], T]) -> T: ...

    def close(self) -> None: ...


class Proposer(Protocol):
    """A `DraftRunner`."""

    def has_room(self, request: Request) -> bool: ...

    def propose(self, requests: Sequence[Request]) -> list[Proposal]: ...

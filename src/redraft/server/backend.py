"""What the routes need of whatever decodes: one engine in this process, or replicas in others."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from redraft.checkpoint.reply_parser import Reply
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.engine.options import Options
from redraft.engine.request import Result
from redraft.errors import EngineLost, require
from redraft.llm import Prompt
from redraft.server.errors import ApiError


class ServedModel(NamedTuple):
    name: str
    context: int
    vocab_size: int
    tokenizer: Tokenizer
    offers: dict[str, Any]  # for the playground


class Load(NamedTuple):
    running: int
    waiting: int
    kv_tokens_used: int
    kv_tokens: int


@dataclass(frozen=True)
class Order:
    """What one HTTP request asks to have decoded."""

    prompts: Sequence[Prompt]
    options: Options
    streams: bool
    is_long: bool  # so that tokenising it would hold other clients up
    fits_context: bool = False  # max_tokens is lowered to what the context has room for, and not refused


class Token(NamedTuple):
    id: int
    logprob: float
    offset: int  # in the answer's text
    likeliest: list[tuple[int, float]]


class Update(NamedTuple):
    """News of one choice: what has become final since the last, or when diffusing, its whole draft."""

    choice: int
    news: Reply
    tokens: list[Token]
    frame: dict[str, Any] | None
    # In the last update only:
    result: Result | None = None
    stop_string: str | None = None
    arrivals: Sequence[tuple[float, int]] = ()  # when tokens became final, and how many


class Call:
    """One HTTP request's choices, as the event loop sees them."""

    def __init__(self, order: Order) -> None:
        self.order, self.size = order, len(order.prompts) * order.options.n
        self.places = self.size  # that it still holds in the queue
        self.prompt_tokens = 0  # each prompt's once
        self.finished: dict[int, Update] = {}
        self.inbox: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    @property
    def results(self) -> dict[int, Result]:
        return {choice: update.result for choice, update in self.finished.items() if update.result}

    @property
    def completion_tokens(self) -> int:
        return sum(len(result.token_ids) for result in self.results.values())

    async def updates(self) -> AsyncIterator[Update]:
        while len(self.finished) < self.size:
            update = await self.inbox.get()
            if isinstance(update, ApiError):
                raise update
            if update.result:
                self.finished[update.choice] = update
            yield update


class Backend(ABC):
    """It keeps count of the queue. Except for `run` and `stop`, its methods belong to the event loop."""

    model: ServedModel

    def __init__(self, max_queue: int) -> None:
        self.max_queue, self.accepted = max_queue, 0
        self.alive = True
        self.lost: EngineLost | None = None

    @abstractmethod
    def run(self, give_up: Callable[[], None]) -> None:
        """Until `stop`. It calls `give_up` once the model is lost."""

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    async def load(self) -> Load: ...

    @abstractmethod
    async def _begin(self, call: Call) -> None:
        """Sets its `prompt_tokens` and starts decoding, or raises RedraftError."""

    @abstractmethod
    def _end(self, call: Call) -> None: ...

    def check_room(self, count: int) -> None:
        if self.lost:
            raise ApiError(503, str(self.lost))
        if self.accepted + count > self.max_queue:
            raise ApiError(
                429, f"the server holds its limit of {self.max_queue} sequences; retry", code="queue_full"
            )

    async def submit(self, order: Order) -> Call:
        call = Call(order)
        require(
            call.size <= self.max_queue, f"prompts times n must be at most {self.max_queue}, the --max-queue"
        )
        self.check_room(call.size)
        self.accepted += call.size
        try:
            await self._begin(call)
        except BaseException:
            self.release(call)
            raise
        return call

    def release(self, call: Call) -> None:
        """Once for each submitted call, finished or not."""
        self._free_places(call, call.places)
        call.inbox.put_nowait(ApiError(499, "the client has gone"))
        self._end(call)

    def _deliver(self, news: list[tuple[Call, Update | ApiError]]) -> None:
        """A sequence that has ended leaves the queue, however slowly its client reads."""
        for call, update in news:
            call.inbox.put_nowait(update)
            if call.places and (isinstance(update, ApiError) or update.result):
                self._free_places(call, 1)

    def _free_places(self, call: Call, count: int) -> None:
        call.places -= count
        self.accepted -= count

"""Runs the engine apart from the event loop, so that a long forward never holds that up."""

import asyncio
import logging
import queue
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from redraft.engine.draft import draft_of
from redraft.engine.request import Request, Result
from redraft.errors import EngineLost
from redraft.llm import LLM
from redraft.server.errors import ApiError
from redraft.server.playground import Framer

log = logging.getLogger(__name__)


class Token(NamedTuple):
    id: int
    logprob: float
    offset: int  # in the answer's text


class Update(NamedTuple):
    """News of one choice: what has become final since the last, or when diffusing, its whole draft."""

    choice: int
    text: str
    tokens: list[Token]
    frame: dict[str, Any] | None
    result: Result | None  # in the last update only


class Call:
    """One HTTP request's choices, as the event loop sees them."""

    def __init__(self, requests: list[Request], streams: bool) -> None:
        self.requests, self.streams = requests, streams
        self.places = len(requests)  # that it still holds in the queue
        self.inbox: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    async def updates(self) -> AsyncIterator[Update]:
        unfinished = len(self.requests)
        while unfinished:
            update = await self.inbox.get()
            if isinstance(update, ApiError):
                raise update
            unfinished -= update.result is not None
            yield update


@dataclass
class Listener:
    call: Call
    choice: int
    sent_text: int = 0
    sent_tokens: int = 0
    framer: Framer = field(default_factory=Framer)


class Worker:
    """`submit` and `release` belong to the event loop. They only queue work, so they never wait."""

    def __init__(self, llm: LLM, max_queue: int) -> None:
        self.llm, self.max_queue = llm, max_queue
        self.accepted = 0
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        self.alive = True
        self.lost: EngineLost | None = None

    def stop(self) -> None:
        self._orders.put(None)

    def check_room(self, count: int) -> None:
        if self.lost:
            raise ApiError(503, str(self.lost))
        if self.accepted + count > self.max_queue:
            raise ApiError(
                429, f"the server holds its limit of {self.max_queue} sequences; retry", code="queue_full"
            )

    def submit(self, call: Call) -> None:
        self.check_room(len(call.requests))
        self._loop = asyncio.get_running_loop()
        self.accepted += len(call.requests)
        self._orders.put(partial(self._add, call))

    def release(self, call: Call) -> None:
        """Once for each submitted call, finished or not."""
        self._free_places(call, call.places)
        call.inbox.put_nowait(ApiError(499, "the client has gone"))
        self._orders.put(partial(self._drop, call))

    def run(self, give_up: Callable[[], None]) -> None:
        """Until `stop`. Call it on the thread that loaded the model: OpenMP gives each thread a team of its
        own, and with two teams every CPU op waits for a wake-up, which halves a small model's speed."""
        try:
            self._serve(give_up)
        finally:
            self.alive = False

    def _serve(self, give_up: Callable[[], None]) -> None:
        while True:
            while not self._listeners or not self._orders.empty():
                if (order := self._orders.get()) is None:
                    return
                order()
            try:
                news = [item for request in self.llm.engine.step() if (item := self._news_of(request))]
            except Exception as error:  # not any one request's doing, but none may be left hanging
                news = [self._failure(request, error) for request in list(self._listeners)]
            if news:
                self._loop.call_soon_threadsafe(self._deliver, news)
            if self.lost:
                give_up()

    def _deliver(self, news: list[tuple[Call, Update | ApiError]]) -> None:
        """On the event loop. A sequence that has ended leaves the queue, however slowly its client reads."""
        for call, update in news:
            call.inbox.put_nowait(update)
            if call.places and (isinstance(update, ApiError) or update.result):
                self._free_places(call, 1)

    def _free_places(self, call: Call, count: int) -> None:
        call.places -= count
        self.accepted -= count

    def _add(self, call: Call) -> None:
        for choice, request in enumerate(call.requests):
            self.llm.engine.add(request)
            self._listeners[request] = Listener(call, choice)

    def _drop(self, call: Call) -> None:
        self.llm.engine.cancel(request for request in call.requests if self._listeners.pop(request, None))

    def _failure(self, request: Request, error: BaseException) -> tuple[Call, ApiError]:
        if isinstance(error, EngineLost):
            self.alive, self.lost = False, error
        else:
            log.error("a request failed", exc_info=error)
        self.llm.engine.cancel([request])
        return self._listeners.pop(request).call, ApiError.from_failure(error)

    def _news_of(self, request: Request) -> tuple[Call, Update | ApiError] | None:
        if request.error:
            return self._failure(request, request.error)
        listener, output = self._listeners[request], request.output
        if not request.done and not listener.call.streams:
            return None
        text, frame = output.settled[listener.sent_text :], None
        if not (text or request.trace or request.done):
            return None
        new = slice(listener.sent_tokens, output.settled_tokens)
        listener.sent_text, listener.sent_tokens = listener.sent_text + len(text), new.stop
        tokens = list(
            map(Token, output.token_ids[new], request.logprobs(new.start, new.stop), output.starts[new])
        )
        if request.trace:
            draft = draft_of(request, self.llm.tokenizer)
            text, frame = str(draft), listener.framer.frame(draft)
            request.trace.clear()  # each step is sent once, and not kept
        if request.done:
            del self._listeners[request]
        return listener.call, Update(
            listener.choice, text, tokens, frame, request.result() if request.done else None
        )

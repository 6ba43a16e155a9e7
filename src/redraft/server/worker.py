"""Runs the engine apart from the event loop, so that a long forward never holds that up."""

import asyncio
import logging
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller

from redraft.engine.options import Options
from redraft.engine.request import Request
from redraft.errors import EngineLost, RedraftError
from redraft.llm import LLM
from redraft.server import playground
from redraft.server.backend import Backend, Call, Load, ServedModel, Update
from redraft.server.errors import ApiError
from redraft.server.listener import Listener

log = logging.getLogger(__name__)

COMPILING_THREADS = 16


class Worker(Backend):
    """The event loop only queues work for the engine's thread, so it never waits for it."""

    def __init__(self, llm: LLM, max_queue: int) -> None:
        super().__init__(max_queue)
        self.llm, config = llm, llm.config
        offers = playground.offers(llm.checkpoint, llm.decoder)
        self.model = ServedModel(
            llm.checkpoint.name, config.context, config.vocab_size, llm.tokenizer, offers
        )
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        # Grammars have threads of their own, so that they cannot take all those that tokenise.
        self._compilers = ThreadPoolExecutor(COMPILING_THREADS, "grammar")

    def warm_up(self) -> None:
        """Does once what a first client would wait for: compiling the kernels and the chat template."""
        llm = self.llm
        llm.engine.runner.apply(methodcaller("prepare_to_serve", llm.engine.scheduler.step_tokens))
        llm.generate([[0] * 4], max_tokens=8, ignore_eos=True, decoder=llm.decoder)
        with suppress(RedraftError):  # the model may have no template, or one that wants other messages
            llm.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        with suppress(RedraftError):  # or no end token
            llm.encode([0], Options(choices=("yes",), max_tokens=1))  # indexes the vocabulary for grammars

    def run(self, give_up: Callable[[], None]) -> None:
        """Call it on the thread that loaded the model: OpenMP gives each thread a team of its own, and
        with two teams every CPU op waits for a wake-up, which halves a small model's speed."""
        try:
            self._serve(give_up)
        finally:
            self.alive = False
            self._compilers.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        self._tasks.put(None)

    async def load(self) -> Load:
        scheduler = self.llm.engine.scheduler
        used = scheduler.kv_tokens - scheduler.free_tokens
        return Load(len(scheduler.running), len(scheduler.waiting), used, scheduler.kv_tokens)

    async def _begin(self, call: Call) -> None:
        self._loop, options = asyncio.get_running_loop(), call.order.options
        if options.constraint_name or options.tools:
            listeners = await self._loop.run_in_executor(self._compilers, self._prepare, call)
        elif call.order.is_long or call.size > 1:
            listeners = await asyncio.to_thread(self._prepare, call)
        else:  # changing threads would cost more than the work
            listeners = self._prepare(call)
        call.prompt_tokens = sum(each.request.canvas.prompt_length for each in listeners[:: options.n])
        self._tasks.put(partial(self._add, listeners))

    def _end(self, call: Call) -> None:
        self._tasks.put(partial(self._drop, call))

    def _prepare(self, call: Call) -> list[Listener]:
        order, options, requests = call.order, call.order.options, []
        for prompt in order.prompts:
            ids = self.llm.encode(prompt, replace(options, max_tokens=1) if order.fits_context else options)
            if order.fits_context and options.max_tokens:
                options = replace(options, max_tokens=min(options.max_tokens, self.model.context - len(ids)))
            requests += [self.llm.request(ids, options.sample(index)) for index in range(options.n)]
        return [Listener(call, choice, request) for choice, request in enumerate(requests)]

    def _serve(self, give_up: Callable[[], None]) -> None:
        while True:
            while not self._listeners or not self._tasks.empty():
                if (task := self._tasks.get()) is None:
                    return
                task()
            try:
                news = [item for request in self.llm.engine.step() if (item := self._news_of(request))]
            except Exception as error:  # not any one request's doing, but none may be left hanging
                news = [self._failure(request, error) for request in list(self._listeners)]
            if news:
                self._loop.call_soon_threadsafe(self._deliver, news)
            if self.lost:
                give_up()

    def _add(self, listeners: list[Listener]) -> None:
        for listener in listeners:
            self.llm.engine.add(listener.request)
            self._listeners[listener.request] = listener

    def _drop(self, call: Call) -> None:
        unfinished = [request for request, listener in self._listeners.items() if listener.call is call]
        self.llm.engine.cancel(self._listeners.pop(request).request for request in unfinished)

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
        listener = self._listeners[request]
        update = listener.update()
        if request.done:
            del self._listeners[request]
        return (listener.call, update) if update else None

"""Several copies of the model behind one server. Each has a process, where a `Worker` does the decoding.

Messages are pickled, and pass only over socket pairs between this process and its children.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from redraft.distributed.data_parallel import Replica
from redraft.errors import EngineLost, RedraftError
from redraft.server.backend import Backend, Call, Load, Order
from redraft.server.errors import ApiError
from redraft.server.worker import Worker, log


class Link:
    """One end of a connection. Threads do the waiting, so that a large message never holds the loop up."""

    def __init__(
        self, connection: Connection, receive: Callable[..., None], closed: Callable[[], None]
    ) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        for work in (partial(self._read, receive, closed), self._write):
            threading.Thread(target=work, name="replica", daemon=True).start()

    def send(self, kind: str, number: int, content: Any = None) -> None:
        self._outbox.put((kind, number, content))

    def _read(self, receive: Callable[..., None], closed: Callable[[], None]) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    receive(*self._connection.recv())
        finally:
            closed()

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports it
            while True:
                self._connection.send(self._outbox.get())


class Replicas(Backend):
    """A call goes to the replica with the fewest sequences: in a tie the first, for its cached prefixes."""

    def __init__(self, replicas: list[Replica], max_queue: int) -> None:
        super().__init__(max_queue)
        self.replicas, self.model = replicas, replicas[0].greeting
        self._numbers = count()
        self._calls: dict[int, tuple[Call, Link]] = {}
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ended: queue.SimpleQueue[Replica | None] = queue.SimpleQueue()
        receive = partial(self._on_loop, self._receive)
        self._links = [Link(each.connection, receive, partial(self._ended.put, each)) for each in replicas]

    def run(self, give_up: Callable[[], None]) -> None:
        try:
            while replica := self._ended.get():
                self.alive, self.lost = False, self.lost or EngineLost(replica.cause_of_death())
                self._on_loop(self._fail_all)
                give_up()
        finally:
            for each in self.replicas:
                each.close()

    def stop(self) -> None:
        self._ended.put(None)

    async def load(self) -> Load:
        loads = await asyncio.gather(*(self._ask(link, "load", next(self._numbers)) for link in self._links))
        return Load(*map(sum, zip(*loads, strict=True)))

    async def _begin(self, call: Call) -> None:
        sequences = dict.fromkeys(self._links, 0)
        for other, link in self._calls.values():
            sequences[link] += other.places
        number, link = next(self._numbers), min(self._links, key=sequences.__getitem__)
        self._calls[number] = call, link
        call.prompt_tokens = await self._ask(link, "begin", number, call.order)

    def _end(self, call: Call) -> None:
        number = next(number for number, (each, _) in self._calls.items() if each is call)
        self._calls.pop(number)[1].send("end", number)

    async def _ask(self, link: Link, kind: str, number: int, content: Any = None) -> Any:
        self._loop = asyncio.get_running_loop()
        self.check_room(0)
        answer = self._awaited[number] = self._loop.create_future()
        link.send(kind, number, content)
        try:
            return await answer
        finally:
            del self._awaited[number]

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._loop:  # until then nothing has been asked
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(function, *arguments)

    def _receive(self, kind: str, number: int, content: Any) -> None:
        if kind == "update" and number in self._calls:
            self._deliver([(self._calls[number][0], content)])
        elif kind == "answer" and (answer := self._awaited.get(number)) and not answer.done():
            (answer.set_exception if isinstance(content, Exception) else answer.set_result)(content)

    def _fail_all(self) -> None:
        error = ApiError(500, str(self.lost))
        for number in self._awaited:
            self._receive("answer", number, error)
        self._deliver([(call, error) for call, _ in self._calls.values()])


class Relay:
    """In a replica: passes the server's orders to the worker, and the worker's updates back."""

    def __init__(self, worker: Worker, connection: Connection) -> None:
        self.worker, self._loop = worker, asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        threading.Thread(target=self._loop.run_forever, name="relay", daemon=True).start()
        self._link = Link(connection, self._hand_over, worker.stop)

    def _hand_over(self, *message: Any) -> None:
        self._loop.call_soon_threadsafe(self._receive, *message)

    def _receive(self, kind: str, number: int, order: Order) -> None:
        if kind != "end":
            self._tasks[number] = self._loop.create_task(
                self._load(number) if kind == "load" else self._follow(number, order)
            )
            self._tasks[number].add_done_callback(lambda _: self._tasks.pop(number))
        elif number in self._tasks:
            self._tasks[number].cancel()

    async def _load(self, number: int) -> None:
        self._link.send("answer", number, await self.worker.load())

    async def _follow(self, number: int, order: Order) -> None:
        try:
            call = await self.worker.submit(order)
        except (RedraftError, ApiError) as error:
            return self._link.send("answer", number, error)
        except Exception as error:
            log.exception("a request failed")
            return self._link.send("answer", number, ApiError.from_failure(error))
        try:
            self._link.send("answer", number, call.prompt_tokens)
            async for update in call.updates():
                self._link.send("update", number, update)
        except ApiError as error:
            self._link.send("update", number, error)
        finally:
            self.worker.release(call)


def run_replica(start_worker: Callable[[str], Worker], device: str, connection: Connection) -> None:
    """Until the server closes the connection, or the model is lost."""
    worker = start_worker(device)
    connection.send(worker.model)
    worker.warm_up()
    connection.send(None)
    Relay(worker, connection)
    worker.run(give_up=worker.stop)
    if worker.lost:
        log.error("%s", worker.lost)
    worker.llm.close()

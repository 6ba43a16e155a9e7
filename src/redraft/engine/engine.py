import threading
from collections.abc import Iterable

import torch

from redraft.decoding.decoder import Prediction
from redraft.decoding.spans import Span
from redraft.engine.parallel import ParallelRunner
from redraft.engine.request import Request
from redraft.engine.runner import Runner
from redraft.engine.scheduler import Scheduler
from redraft.errors import EngineLost


class Engine:
    """The one loop. Any thread may add requests and call `step`, which advances everyone's."""

    def __init__(self, runner: Runner | ParallelRunner, scheduler: Scheduler, dtype: torch.dtype) -> None:
        self.runner, self.scheduler, self.dtype = runner, scheduler, dtype
        self.lock = threading.RLock()
        self._stepping = False
        self._cancelled: list[Request] = []

    def add(self, request: Request) -> None:
        with self.lock:
            self.scheduler.add(request)

    def cancel(self, requests: Iterable[Request]) -> None:
        with self.lock:
            self._cancelled += requests
            # The garbage collector may close an abandoned stream in mid-step, while its slots are in use.
            while self._cancelled and not self._stepping:
                self.scheduler.remove(self._cancelled.pop())

    def step(self) -> list[Request]:
        """Returns the requests that took part. One that fails is done, and holds its error."""
        with self.lock:
            self._stepping = True
            try:
                batch = self.scheduler.schedule()
                for (request, span), outcome in zip(
                    batch, self._predict(batch) if batch else [], strict=True
                ):
                    self._advance(request, span, outcome)
            finally:
                self._stepping = False
                self.cancel([])
            return [request for request, _ in batch]

    def _advance(self, request: Request, span: Span, outcome: Prediction | Exception) -> None:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            request.advance(span, outcome)
        except BaseException as error:
            request.error, request.done = error, True
            if not isinstance(error, Exception):
                raise
        finally:
            if request.done:
                self.scheduler.remove(request)

    def _predict(self, batch: list[tuple[Request, Span]]) -> list[Prediction | Exception]:
        """A failed forward changes no request, so halves are tried again until the culprit stands alone."""
        try:
            return list(self.runner.predict(batch))
        except EngineLost:
            raise
        except Exception as error:
            if len(batch) == 1:
                return [error]
        half = len(batch) // 2
        return self._predict(batch[:half]) + self._predict(batch[half:])

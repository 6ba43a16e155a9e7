import threading
from collections.abc import Iterable

import torch

from redraft.engine.request import Request
from redraft.engine.runner import Runner
from redraft.engine.scheduler import Scheduler


class Engine:
    """The one loop. Any thread may add requests and call `step`, which advances everyone's."""

    def __init__(self, runner: Runner, scheduler: Scheduler, dtype: torch.dtype) -> None:
        self.runner, self.scheduler, self.dtype = runner, scheduler, dtype
        self.lock = threading.RLock()

    def add(self, request: Request) -> None:
        with self.lock:
            self.scheduler.add(request)

    def cancel(self, requests: Iterable[Request]) -> None:
        with self.lock:
            for request in requests:
                self.scheduler.remove(request)

    def step(self) -> None:
        with self.lock:
            batch = self.scheduler.schedule()
            if not batch:
                return
            # A failed forward changes no request, so its error is only the stepping caller's.
            predictions = self.runner.predict(batch)
            for (request, span), prediction in zip(batch, predictions, strict=True):
                try:
                    request.advance(span, prediction)
                except BaseException as error:
                    request.error, request.done = error, True
                    if not isinstance(error, Exception):
                        raise
                finally:
                    if request.done:
                        self.scheduler.remove(request)

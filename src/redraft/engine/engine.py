import threading
import time
from collections.abc import Callable, Iterable

import numpy as np

from redraft.decoding.decoder import Prediction
from redraft.decoding.proposal import Proposal
from redraft.decoding.spans import Span
from redraft.engine.draft_budget import DraftBudget
from redraft.engine.interfaces import Executor, Proposer
from redraft.engine.interrupts import interrupts_deferred
from redraft.engine.request import Request
from redraft.engine.scheduler import Scheduler
from redraft.errors import EngineLost, KVLost

Batch = list[tuple[Request, Span]]


class Engine:
    """The one loop. Any thread may add requests and call `step`, which advances everyone's."""

    def __init__(self, runner: Executor, scheduler: Scheduler, drafter: Proposer | None) -> None:
        self._runner: Executor | None = runner
        self.scheduler, self.drafter = scheduler, drafter
        self.budget = DraftBudget(runner.device.type)
        self.lock = threading.RLock()
        self._stepping = False
        self._cancelled: list[Request] = []

    @property
    def runner(self) -> Executor:
        if not self._runner:
            raise EngineLost("this model has been closed; load it again")
        return self._runner

    @runner.setter
    def runner(self, runner: Executor) -> None:
        self._runner = runner

    def close(self) -> None:
        with self.lock:
            if self._runner:
                self._runner.close()
            self._runner = self.drafter = None

    def replace_model(self, replace: Callable[[Executor], None]) -> None:
        """Between steps. Running requests keep their text, and all KV is computed again by the new model."""
        with self.lock:
            try:
                replace(self.runner)
            finally:
                self.scheduler.preempt_all()

    def add(self, request: Request) -> None:
        with self.lock:
            self.scheduler.add(request)

    def cancel(self, requests: Iterable[Request]) -> None:
        with self.lock:
            self._cancelled += requests
            # The garbage collector may close an abandoned stream in mid-step, while its pages are in use.
            while self._cancelled and not self._stepping:
                with interrupts_deferred():
                    self.scheduler.remove(self._cancelled.pop())

    def step(self) -> list[Request]:
        """Returns the requests that took part. One that fails is done, and holds its error."""
        with self.lock:
            try:
                # Ctrl-C may cut a forward short, which changes no request, but nothing else.
                with interrupts_deferred():
                    self._stepping = True
                    batch = self.budget.add_drafts(self.scheduler.schedule())
                outcomes = self._predict(batch) if batch else []
                with interrupts_deferred():
                    self._advance(batch, outcomes)
                    self._draft()
                    for request, _ in batch:
                        if request.on_step and not request.error:
                            self._attempt(request, request.on_step, request)
            except KVLost as error:
                return self._start_again(batch, error)
            finally:
                self._stepping = False
                self.cancel([])
            return [request for request, _ in batch]

    def _start_again(self, batch: Batch, error: KVLost) -> list[Request]:
        """With steps of half the size, until the culprit stands alone."""
        self.scheduler.preempt_all()
        if len(batch) > 1:
            self.scheduler.step_tokens = _positions(batch) // 2
            return []
        self._fail(batch[0][0], error)
        return [batch[0][0]]

    def _predict(self, batch: Batch) -> list[Prediction | Exception]:
        """A failed forward changes no request, so halves are tried again until the culprit stands alone."""
        try:
            start = time.perf_counter()
            predictions = self.runner.predict(batch)
            self.budget.target.observe(_positions(batch), time.perf_counter() - start)
            return list(predictions)
        except (EngineLost, KVLost):
            raise
        except Exception as error:
            if len(batch) == 1:
                return [error]
        half = len(batch) // 2
        return self._predict(batch[:half]) + self._predict(batch[half:])

    def _advance(self, batch: Batch, outcomes: list[Prediction | Exception]) -> None:
        self.budget.rounds += any(request.decoder.adapts for request, _ in batch)
        free_rows, moves = self.budget.free_rows_each(len(batch)), []
        try:
            for (request, span), outcome in zip(batch, outcomes, strict=True):
                request.canvas.free_rows = free_rows
                if isinstance(outcome, Exception):
                    self._fail(request, outcome)
                else:
                    self._attempt(request, request.advance, span, outcome)
                    moves += request.accepted_slots(span)
        finally:
            if moves:
                self.runner.copy_slots(*np.array(moves).T.copy())

    def _draft(self) -> None:
        """Answers each decoder that has a guess to be revised, pass by pass, until it has its next `Read`."""
        asking = [request for request in self.scheduler.running if request.guess]
        helped: list[Request] = []
        if asking and self.drafter:
            pays = self.budget.allows_drafter(len(asking), max(each.decoder.draft_passes for each in asking))
            helped = [
                each for each in asking if self.drafter.has_room(each) and (pays or not each.decoder.adapts)
            ]
        while asking:
            proposals = dict(zip(helped, self._propose(helped), strict=True)) if helped else {}
            for request in asking:
                self._attempt(request, request.revise, proposals.get(request, []))
            asking, helped = (
                [each for each in those if each.guess and not each.done] for those in (asking, helped)
            )

    def _propose(self, requests: list[Request]) -> list[Proposal]:
        assert self.drafter
        start = time.perf_counter()
        proposals = self.drafter.propose(requests)
        self.budget.drafter.observe(len(requests), time.perf_counter() - start)
        return proposals

    def _attempt(self, request: Request, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            self._fail(request, error)
            if not isinstance(error, Exception):
                raise
        if request.done:
            self.scheduler.remove(request)

    def _fail(self, request: Request, error: BaseException) -> None:
        request.error, request.done = error, True
        self.scheduler.remove(request)


def _positions(batch: Batch) -> int:
    return sum(span.stop - span.start for _, span in batch)

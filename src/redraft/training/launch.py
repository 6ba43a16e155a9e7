"""Runs a recipe from start to finish: the output's lock, progress, and stopping on a signal."""

import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.progress import Progress as ProgressBar

from redraft.errors import require
from redraft.training.curves import recording
from redraft.training.loop import Settings, TrainingLoop
from redraft.training.parallel_context import ParallelContext
from redraft.training.state import STATE_FILE
from redraft.utils.files import locked

FIRST_LINE_AFTER_STEPS = 5  # so that a log soon shows that the run has begun
LOSSES_AVERAGED = 100


def launch(
    kind: Callable[[Settings, ParallelContext], TrainingLoop[Settings]], recipe: Settings, bar: ProgressBar
) -> int:
    """Returns the exit status. The output is locked before the trainer is built, so that may write in it."""

    def say(line: str) -> None:
        if parallel.leads:
            bar.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    parallel = ParallelContext(recipe.device)
    with ExitStack() as held:
        with parallel.leader_only() as leads:
            if leads:
                held.enter_context(_locked(Path(recipe.output)))
        trainer = kind(recipe, parallel)
        with _stopping_on_signals(trainer) as received:
            if parallel.leads:
                _run_and_show(trainer, bar, say)
            else:
                deque(trainer.run(), maxlen=0)
        stopped = parallel.any(trainer.stop_requested)
        farewell = (
            f"Stopped at step {trainer.step} of {trainer.steps} and saved in {recipe.output}; "
            "the same command carries on"
        )
        for line in [farewell] if stopped else trainer.closing_report():
            say(line)
    parallel.destroy()
    return 128 + next(iter(received), signal.SIGTERM) if stopped else 0


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A run that is refused leaves no folder behind."""
    require(not folder.is_file(), f"{folder} is a file; choose a folder as the output")
    new = not folder.exists()
    try:
        with locked(folder / STATE_FILE, shown_as=folder):
            yield
    finally:
        if new:
            with suppress(OSError):  # it is not empty
                folder.rmdir()


@contextmanager
def _stopping_on_signals(trainer: TrainingLoop[Any]) -> Iterator[list[int]]:
    """Yields the signals received. The first saves after the current step; a second Ctrl-C does not wait."""
    received: list[int] = []

    def request_stop(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        trainer.stop_requested = True

    before = {number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run_and_show(trainer: TrainingLoop[Any], bar: ProgressBar, say: Callable[[str], None]) -> None:
    losses: deque[float] = deque(maxlen=LOSSES_AVERAGED)
    tokens, start, first_step = 0, time.perf_counter(), trainer.step
    with bar:
        task = bar.add_task("", total=trainer.steps, completed=trainer.step)
        for progress in recording(trainer):
            losses.append(progress.loss)
            tokens += progress.tokens
            speed = tokens / (time.perf_counter() - start)
            status = f"loss {statistics.fmean(losses):.4f}, {speed:,.0f} tokens/s"
            bar.update(task, completed=progress.step, description=status)
            if progress.saved or (bar.disable and progress.step == first_step + FIRST_LINE_AFTER_STEPS):
                scores = (
                    f"{name.replace('_', ' ')} {value:.4g}" for name, value in progress.validation.items()
                )
                checked = f"; validation {', '.join(scores)}" if progress.validation else ""
                say(f"step {progress.step} of {trainer.steps}: {status}{checked}")

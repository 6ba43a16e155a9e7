"""Progress, on stderr, and tables."""

import sys
import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

from rich import progress
from rich.console import Console

from redraft.batch.job import BatchJob
from redraft.engine.request import Result

FIRST_LINE_SECONDS = 10  # a short job prints none
SECONDS_BETWEEN_LINES = 30


class ProgressBar(progress.Progress):
    """A bar in a terminal. Where stderr goes to a file or a pipe, a plain line now and then."""

    def __init__(self, *columns: progress.ProgressColumn, **settings: Any) -> None:
        super().__init__(*columns, **settings)
        self._next_line: float | None = None

    def start(self) -> None:
        super().start()
        self._next_line = self.get_time() + FIRST_LINE_SECONDS

    def update(self, task_id: progress.TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if not self.disable or self._next_line is None or self.get_time() < self._next_line:
            return
        self._next_line = self.get_time() + SECONDS_BETWEEN_LINES
        [task] = (task for task in self.tasks if task.id == task_id)
        count = f"{task.completed:.0f} of {task.total:.0f}" if task.total else f"{task.completed:.0f}"
        left = f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        print(", ".join(filter(None, (count, task.description, left))), file=sys.stderr, flush=True)


def progress_bar() -> ProgressBar:
    return ProgressBar(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
        speed_estimate_period=600,
    )


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> None:
    """The first `words` columns are aligned left, and the numbers right. No cell is ever cut."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in (headings, *rows):
        cells = (cell.ljust(widths[n]) if n < words else cell.rjust(widths[n]) for n, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def run_job(job: BatchJob, done: Collection[int], deliver: Callable[[int, Result], None]) -> None:
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("", total=len(job.rows), completed=len(done))
        for index, result in job.results(done):
            deliver(index, result)
            tokens += len(result.token_ids)
            bar.update(task, advance=1, description=f"{tokens / (time.perf_counter() - start):,.0f} tokens/s")

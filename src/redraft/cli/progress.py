"""Progress bars, on stderr and only in a terminal."""

import sys
import time
from collections.abc import Callable, Collection

from rich import progress
from rich.console import Console

from redraft.engine.request import Result
from redraft.jobs import Job


def progress_bar() -> progress.Progress:
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
    )


def run_job(job: Job, done: Collection[int], deliver: Callable[[int, Result], None]) -> None:
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("", total=len(job.rows), completed=len(done))
        for index, result in job.results(done):
            deliver(index, result)
            tokens += len(result.token_ids)
            bar.update(task, advance=1, description=f"{tokens / (time.perf_counter() - start):,.0f} tokens/s")

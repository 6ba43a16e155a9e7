"""Progress bars, on stderr and only in a terminal, and tables."""

import sys
import time
from collections.abc import Callable, Collection, Sequence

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


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> None:
    """The first `words` columns are aligned left, and the numbers right. No cell is ever cut."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in (headings, *rows):
        cells = (cell.ljust(widths[n]) if n < words else cell.rjust(widths[n]) for n, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def run_job(job: Job, done: Collection[int], deliver: Callable[[int, Result], None]) -> None:
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("", total=len(job.rows), completed=len(done))
        for index, result in job.results(done):
            deliver(index, result)
            tokens += len(result.token_ids)
            bar.update(task, advance=1, description=f"{tokens / (time.perf_counter() - start):,.0f} tokens/s")

"""Flags and helpers that several commands share."""

import sys
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from rich.progress import Progress

    from redraft.engine.request import Result
    from redraft.jobs import Job
    from redraft.llm import LLM

TINY_NOTICE = (
    "redraft: no --model given, so this is the embedded toy, which only solves short word problems with "
    "numbers below 100. For real work try --model Zigeng/DMax-16B."
)

Model = Annotated[str | None, Option(help="A hub id, a folder, tiny or tiny-base.  [default: tiny]")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps.  [default: cuda if there is one]")]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16.  [default: auto]")]
Quantize = Annotated[str | None, Option(help="int8, fp8 or int4, applied while loading.")]
Attention = Annotated[str | None, Option(help="full or block_causal, for a checkpoint that does not say.")]
Grid = Annotated[str | None, Option(help="absolute or prompt_end, for a checkpoint that does not say.")]
BlockSize = Annotated[int | None, Option(help="Positions decoded together.  [default: the model's]")]
MaxBatch = Annotated[int | None, Option(help="Requests decoded at once.  [default: 64]")]
KvTokens = Annotated[int | None, Option(help="Size of the KV pool.  [default: from free memory]")]
Decoder = Annotated[str | None, Option(help="vanilla, threshold, factor, spd or rdd, as name:key=value,...")]
Cache = Annotated[str | None, Option(help="none, prefix or dual.  [default: dual]")]
MaxTokens = Annotated[int | None, Option(help="[default: 2048, or 256 on a bidirectional model]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]


def load(model: str | None, **settings: Any) -> "LLM":
    from redraft.llm import LLM

    if model is None:
        print(TINY_NOTICE, file=sys.stderr)
    return LLM("tiny" if model is None else model, **{k: v for k, v in settings.items() if v is not None})


def progress_bar() -> "Progress":
    """On stderr, and only in a terminal."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
    )


def run_job(job: "Job", done: Collection[int], deliver: Callable[[int, "Result"], None]) -> None:
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("", total=len(job.rows), completed=len(done))
        for index, result in job.results(done):
            deliver(index, result)
            tokens += len(result.token_ids)
            bar.update(task, advance=1, description=f"{tokens / (time.perf_counter() - start):,.0f} tokens/s")

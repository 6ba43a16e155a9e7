import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli.flags import Decoder, MaxTokens, ModelFlags, Overwrite
from redraft.files import check_output
from redraft.journal import Journal
from redraft.rows import read_rows


def distill(
    prompts: Annotated[Path, Option(help="JSONL rows with prompt or messages, or .txt lines.")],
    output: Annotated[Path, Option(help="JSONL to write, ready for `train`. Rerun to resume.")],
    source: ModelFlags,
    overwrite: Overwrite = False,
    decoder: Decoder = "threshold:threshold=0.95",
    max_tokens: MaxTokens = None,
) -> None:
    """Turn a model's own careful answers into training data."""
    from redraft.cli.progress import run_job
    from redraft.engine.options import parse_options
    from redraft.jobs import Job
    from redraft.training.distill import distilled_row, question_of

    options = parse_options({"decoder": decoder, "max_tokens": max_tokens})
    check_output(output, overwrite)
    rows = read_rows(prompts)
    llm = source.load()
    job = Job(llm, rows, question_of, options)
    journal = Journal(output, ["distill", job.identity()], overwrite)
    run_job(job, journal.rows, lambda index, result: journal.add(index, distilled_row(rows[index], result)))
    journal.finish()
    dropped = sum(row is None for row in journal.rows.values())
    print(f"Wrote {len(rows) - dropped} answers to {output}; dropped {dropped} unfinished.", file=sys.stderr)

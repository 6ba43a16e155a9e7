import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli.flags import (
    ROW_FORMATS,
    ClusterFlags,
    Decoder,
    MaxTokens,
    ModelFlags,
    Overwrite,
    PromptColumn,
)
from redraft.files import check_output
from redraft.journal import Journal
from redraft.rows import Columns, Row, read_rows


def distill(
    prompts: Annotated[str, Option(help=f"Rows with prompt, question or messages: {ROW_FORMATS}")],
    output: Annotated[Path, Option(help="JSONL to write, ready for `train`. Rerun to resume.")],
    source: ModelFlags,
    cluster: ClusterFlags,
    prompt_column: PromptColumn = None,
    overwrite: Overwrite = False,
    decoder: Decoder = "threshold:threshold=0.95",
    max_tokens: MaxTokens = None,
) -> None:
    """Turn a model's own careful answers into training data."""
    from redraft.cli.progress import run_job
    from redraft.engine.options import parse_options
    from redraft.jobs import Job
    from redraft.training.distill import distilled_row

    options = parse_options({"decoder": decoder, "max_tokens": max_tokens})
    check_output(output, overwrite)
    rows = read_rows(prompts, Columns(prompt_column))
    job = Job(cluster.load(source), rows, Row.question, options)
    journal = Journal(
        output,
        job.identity() | {"command": "distill"},
        overwrite,
        lambda: [["distill", each] for each in job.version_1_identities()],
    )
    run_job(job, journal.rows, lambda index, result: journal.add(index, distilled_row(rows[index], result)))
    journal.finish()
    dropped = sum(row is None for row in journal.rows.values())
    print(f"Wrote {len(rows) - dropped} answers to {output}; dropped {dropped} unfinished.", file=sys.stderr)

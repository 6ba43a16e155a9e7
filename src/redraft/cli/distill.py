import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.batch.journal import Journal
from redraft.cli.flags import (
    ROW_FORMATS,
    ClusterFlags,
    MaxTokens,
    ModelFlags,
    Overwrite,
    PromptColumn,
)
from redraft.data.rows import Columns, Row, read_conversations
from redraft.errors import RedraftError
from redraft.utils.files import claim_output


def distill(
    prompts: Annotated[str, Option(help=f"Rows with a prompt or messages: {ROW_FORMATS}")],
    output: Annotated[Path, Option(help="JSONL to write, ready for `train`. Rerun to resume.")],
    source: ModelFlags,
    cluster: ClusterFlags,
    prompt_column: PromptColumn = None,
    overwrite: Overwrite = False,
    decoder: Annotated[
        str | None,
        Option(help="As name:key=value,...  [default: threshold:threshold=0.95, or DiffusionGemma's own]"),
    ] = None,
    max_tokens: MaxTokens = None,
) -> None:
    """Turn a model's own careful answers into training data."""
    from redraft.batch.job import BatchJob
    from redraft.cli.progress import run_job
    from redraft.engine.options import parse_options
    from redraft.training.distill import careful_decoder, distilled_row

    options = parse_options({"decoder": decoder, "max_tokens": max_tokens})
    with claim_output(output, overwrite):
        rows = read_conversations(prompts, Columns(prompt_column))
        llm = cluster.load(source)
        tokenizer = llm.checkpoint.tokenizer
        options = options if decoder else replace(options, decoder=careful_decoder(llm.checkpoint))
        job = BatchJob(llm, rows, Row.question if tokenizer.template else Row.plain_prompt, options)
        journal = Journal(
            output,
            job.identity() | {"command": "distill"},
            overwrite,
            lambda: [["distill", each] for each in job.version_1_identities()],
            job.asks_as_version_1,
        )
        run_job(
            job,
            journal.rows,
            lambda index, result: journal.add(
                index, distilled_row(rows[index], job.prompts[index], result, tokenizer)
            ),
        )
        dropped = sum(row is None for row in journal.rows.values())
        if dropped == len(rows):
            journal.discard()
            raise RedraftError(
                f"all {dropped} answers were cut off or empty, so nothing was written; raise --max-tokens"
            )
        journal.finish()
    summary = f"Wrote {len(rows) - dropped} answers to {output}; dropped {dropped} unfinished or empty."
    print(summary, file=sys.stderr)

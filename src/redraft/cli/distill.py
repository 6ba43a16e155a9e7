import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli import shared
from redraft.files import check_output
from redraft.journal import Journal
from redraft.rows import read_rows


def distill(
    prompts: Annotated[Path, Option(help="JSONL rows with prompt or messages, or .txt lines.")],
    output: Annotated[Path, Option(help="JSONL to write, ready for `train`. Rerun to resume.")],
    model: shared.Model = None,
    overwrite: shared.Overwrite = False,
    decoder: shared.Decoder = "threshold:threshold=0.95",
    max_tokens: shared.MaxTokens = None,
    block_size: shared.BlockSize = None,
    attention: shared.Attention = None,
    grid: shared.Grid = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    quantize: shared.Quantize = None,
    max_batch: shared.MaxBatch = None,
    kv_tokens: shared.KvTokens = None,
) -> None:
    """Have a model answer prompts carefully, as training data for itself."""
    from redraft.engine.options import parse_options
    from redraft.jobs import Job
    from redraft.training.distill import distilled_row, question_of

    options = parse_options({"decoder": decoder, "max_tokens": max_tokens})
    check_output(output, overwrite)
    rows = read_rows(prompts)
    llm = shared.load(
        model, device=device, dtype=dtype, quantize=quantize, block_size=block_size, attention=attention,
        grid=grid, max_batch=max_batch, kv_tokens=kv_tokens,
    )  # fmt: skip
    job = Job(llm, rows, question_of, options)
    journal = Journal(output, ["distill", job.identity()], overwrite)
    shared.run_job(
        job, journal.rows, lambda index, result: journal.add(index, distilled_row(rows[index], result))
    )
    journal.finish()
    dropped = sum(row is None for row in journal.rows.values())
    print(f"Wrote {len(rows) - dropped} answers to {output}; dropped {dropped} unfinished.", file=sys.stderr)

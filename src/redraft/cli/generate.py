import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from redraft.cli.flags import ROW_FORMATS, DecodingFlags, ModelFlags, Overwrite, Raw
from redraft.errors import require
from redraft.files import check_output, decode_text, write_json, write_text
from redraft.journal import Journal
from redraft.rows import Row, read_rows

if TYPE_CHECKING:
    from redraft.engine.request import Result
    from redraft.jobs import Job

TRACE_VERSION = 1


def generate(
    source: ModelFlags,
    decoding: DecodingFlags,
    prompt: Annotated[str | None, Argument(help="The prompt. Left out, it is read from stdin.")] = None,
    input: Annotated[str | None, Option(help=f"Rows with prompt or messages: {ROW_FORMATS}")] = None,
    output: Annotated[Path | None, Option(help="JSONL to write. Rerun to resume.")] = None,
    overwrite: Overwrite = False,
    as_json: Annotated[bool, Option("--json", help="Give token ids and counts as well as text.")] = False,
    trace: Annotated[Path | None, Option(help="Save every step, as an .html page or as .json.")] = None,
    raw: Raw = False,
) -> None:
    """Answer one prompt, or a file of them."""
    from redraft.engine.options import parse_options

    # All that can be refused is, before the model loads.
    given = asdict(decoding) | {"trace": trace is not None}
    options = parse_options(given)
    require(prompt is None or input is None, "give a prompt or --input, not both")
    require(not trace or not (input or output), "--trace follows one prompt; leave out --input and --output")
    for path in filter(None, (output, trace)):
        check_output(path, overwrite)
    rows = read_rows(input) if input else [Row({"prompt": _read_prompt(prompt)}, "the prompt")]
    for row in rows:
        require(
            "text" not in row.fields, f'{row.source}: the answer would replace its "text"; rename that field'
        )

    llm = source.load()
    prompt_of = Row.prompt if raw else Row.messages
    if input or output:
        from redraft.jobs import Job

        _answer_rows(Job(llm, rows, prompt_of, options), output, overwrite, as_json)
        return
    if sys.stdout.isatty() and not as_json:
        from redraft.cli.live import DraftView

        result = DraftView().show(llm.drafts(prompt_of(rows[0]), **given))
    else:
        [result] = llm.generate([prompt_of(rows[0])], **given)
        print(json.dumps(_details(result)) if as_json else result.text)
    if trace and trace.suffix.lower() != ".json":
        from redraft.playground import trace_page

        page = trace_page(
            rows[0].fields["prompt"], str(options.decoder or llm.decoder), result, llm.checkpoint
        )
        write_text(trace, page)
    elif trace:
        write_json(trace, {"format_version": TRACE_VERSION} | asdict(result))


def _read_prompt(prompt: str | None) -> str:
    if prompt is None:
        require(not sys.stdin.isatty(), "give a prompt, pipe one in, or name a file with --input")
        prompt = decode_text(sys.stdin.buffer.read(), "stdin").removesuffix("\n")
    require(prompt.strip(), "the prompt is empty")
    return prompt


def _answer_rows(job: "Job", output: Path | None, overwrite: bool, as_json: bool) -> None:
    from redraft.cli.progress import run_job

    def answered(index: int, result: "Result") -> dict[str, Any]:
        # Whatever the row already has is the user's, and stays.
        fields = job.rows[index].fields
        added = _details(result) if as_json else {"text": result.text}
        return fields | {key: value for key, value in added.items() if key not in fields}

    if output:
        journal = Journal(
            output,
            job.identity() | {"command": "generate --json" if as_json else "generate"},
            overwrite,
            lambda: [[each, as_json] for each in job.version_1_identities()],
        )
        run_job(job, journal.rows, lambda index, result: journal.add(index, answered(index, result)))
        journal.finish()
        return

    early: dict[int, dict[str, Any]] = {}
    printed = 0

    def print_in_order(index: int, result: "Result") -> None:
        nonlocal printed
        early[index] = answered(index, result)
        while printed in early:
            print(json.dumps(early.pop(printed), default=str), flush=True)
            printed += 1

    run_job(job, (), print_in_order)


def _details(result: "Result") -> dict[str, Any]:
    return {key: value for key, value in vars(result).items() if key != "trace"}

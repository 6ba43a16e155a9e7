import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from redraft.batch.journal import Journal
from redraft.cli.flags import (
    ROW_FORMATS,
    DecodingFlags,
    ModelFlags,
    Overwrite,
    PromptColumn,
    Raw,
    ReplyFlags,
    ToolFlags,
    checked_options,
)
from redraft.data.rows import Columns, Row, check_conversations, read_rows
from redraft.errors import require
from redraft.utils.files import claim_output, decode_text, write_json, write_text

if TYPE_CHECKING:
    from redraft.batch.job import BatchJob
    from redraft.engine.request import Result
    from redraft.llm import LLM

TRACE_VERSION = 1
OPTIONAL_PARTS = ("reasoning", "tool_calls", "top_logprobs")  # of a result: written only if there are any
Answered = Callable[[int, "Result"], dict[str, Any]]  # the row to write for an input and its result


def generate(
    source: ModelFlags,
    decoding: DecodingFlags,
    reply: ReplyFlags,
    tools: ToolFlags,
    prompt: Annotated[str | None, Argument(help="The prompt. Left out, it is read from stdin.")] = None,
    input: Annotated[str | None, Option(help=f"Rows with prompt or messages: {ROW_FORMATS}")] = None,
    output: Annotated[Path | None, Option(help="JSONL to write. Rerun to resume.")] = None,
    prompt_column: PromptColumn = None,
    overwrite: Overwrite = False,
    as_json: Annotated[bool, Option("--json", help="Give token ids and counts as well as text.")] = False,
    trace: Annotated[Path | None, Option(help="Save every step, as an .html page or as .json.")] = None,
    raw: Raw = False,
    n: Annotated[int, Option("--n", "-n", help="Answers for each prompt.")] = 1,
    top_logprobs: Annotated[int, Option(help="With --json, list each token's likeliest rivals.")] = 0,
    continue_final_message: Annotated[
        bool, Option("--continue-final-message", help="Carry on the reply that each row ends with.")
    ] = False,
) -> None:
    """Answer one prompt, or a file of them."""
    # All that can be refused is, before the model loads.
    given = asdict(decoding) | reply.options() | tools.options()
    given |= {"trace": trace is not None, "n": n, "top_logprobs": top_logprobs}
    given |= {"continue_final_message": continue_final_message}
    options = checked_options(given)
    require(prompt is None or input is None, "give a prompt or --input, not both")
    require(not trace or not (input or output), "--trace follows one prompt; leave out --input and --output")
    require(not trace or n == 1, "--trace follows one answer; leave out --n")
    require(as_json or not top_logprobs, "--top-logprobs needs --json")
    require(input or not continue_final_message, "--continue-final-message needs --input, with messages")
    require(input or not prompt_column, "--prompt-column needs --input")
    with claim_output(output or trace, overwrite):
        if input:
            rows = read_rows(input, Columns(prompt_column))
            check_conversations([row for row in rows if not (raw and row.token_ids())], input)
        else:
            rows = [Row({"prompt": _read_prompt(prompt)}, "the prompt")]
        llm, prompt_of = source.load(), Row.raw_prompt if raw else Row.question
        if input or output:
            from redraft.cli.generate_job import GenerateJob

            if raw and not llm.tokenizer.template:
                prompt_of = Row.plain_prompt
            job = GenerateJob(llm, rows, lambda row: row.token_ids() or prompt_of(row), options)
            _answer_rows(job, output, overwrite, as_json)
        else:
            _answer_one(llm, prompt_of(rows[0]), given, as_json, trace, overwrite)


def _answer_one(
    llm: "LLM", prompt: Any, given: dict[str, Any], as_json: bool, trace: Path | None, overwrite: bool
) -> None:
    from redraft.decoding import parse_decoder
    from redraft.server.playground import Recording

    recording = Recording()
    if sys.stdout.isatty() and not as_json and given["n"] == 1 and not given["tools"]:
        from redraft.cli.live import DraftView

        result = DraftView().show(recording.follow(llm.drafts(prompt, **given)))
    else:
        results = [recording.take(llm.drafts(prompt, **given))] if trace else llm.generate([prompt], **given)
        for result in results:
            print(json.dumps(_details(result)) if as_json else _as_text(result))
    if trace and trace.suffix.lower() != ".json":
        asked = prompt if isinstance(prompt, str) else prompt[0]["content"]
        decoder = parse_decoder(given["decoder"] or llm.decoder)
        write_text(trace, recording.page(llm.checkpoint.name, asked, str(decoder)), overwrite)
    elif trace:
        write_json(trace, {"format_version": TRACE_VERSION} | asdict(result), overwrite)


def _read_prompt(prompt: str | None) -> str:
    if prompt is None:
        require(not sys.stdin.isatty(), "give a prompt, pipe one in, or name a file with --input")
        prompt = decode_text(sys.stdin.buffer.read(), "stdin").removesuffix("\n")
    require(prompt.strip(), "the prompt is empty")
    return prompt


def _answer_rows(job: "BatchJob", output: Path | None, overwrite: bool, as_json: bool) -> None:
    answer_key = _answer_key(job.rows)

    def answered(index: int, result: "Result") -> dict[str, Any]:
        added = _details(result) if as_json else {"text": result.text} | _reply_parts(result)
        added = {answer_key: added.pop("text")} | added
        # Whatever the row already has is the user's, and stays.
        fields = job.rows[index].fields
        return fields | {key: value for key, value in added.items() if key not in fields}

    if output:
        journal = Journal(
            output,
            job.identity() | {"command": "generate --json" if as_json else "generate"},
            overwrite,
            lambda: [[each, as_json] for each in job.version_1_identities(with_answer=True)],
            lambda index: job.asks_as_version_1(index, with_answer=True),
        )
        cut_off = _write_rows(job, answered, journal)
    else:
        cut_off = _print_rows(job, answered)
    if cut_off:
        print(
            f"redraft: {len(cut_off)} of {len(job.rows)} answers were cut off by --max-tokens or the model's "
            f"context; the first is for {job.rows[min(cut_off)].source}",
            file=sys.stderr,
        )


def _answer_key(rows: Sequence[Row]) -> str:
    key = "text"
    while any(key in row.fields for row in rows):
        key = f"generated_{key}"
    if key != "text":
        print(f'redraft: the rows have a "text" already, so each answer goes in "{key}"', file=sys.stderr)
    return key


def _write_rows(job: "BatchJob", answered: Answered, journal: Journal) -> set[int]:
    """Returns the rows whose answers were cut off, in this run or in one that it resumes."""
    from redraft.cli.progress import run_job

    def save(index: int, result: "Result") -> None:
        if result.finish_reason == "length":
            journal.flagged.add(index)
        journal.add(index, answered(index, result))

    run_job(job, journal.rows, save)
    journal.finish()
    return journal.flagged


def _print_rows(job: "BatchJob", answered: Answered) -> set[int]:
    """In the input's order. Returns the rows whose answers were cut off."""
    from redraft.cli.progress import run_job

    early: dict[int, dict[str, Any]] = {}
    printed, cut_off = 0, set()

    def print_in_order(index: int, result: "Result") -> None:
        nonlocal printed
        early[index] = answered(index, result)
        if result.finish_reason == "length":
            cut_off.add(index)
        while printed in early:
            print(json.dumps(early.pop(printed), default=str), flush=True)
            printed += 1

    run_job(job, (), print_in_order)
    return cut_off


def _details(result: "Result") -> dict[str, Any]:
    details = {key: value for key, value in vars(result).items() if key not in ("trace", *OPTIONAL_PARTS)}
    return details | _reply_parts(result)


def _reply_parts(result: "Result") -> dict[str, Any]:
    return {key: value for key in OPTIONAL_PARTS if (value := getattr(result, key))}


def _as_text(result: "Result") -> str:
    """Each tool call is a line of JSON. Reasoning goes to stderr, so that a pipe gets the answer alone."""
    if result.reasoning:
        print(result.reasoning, file=sys.stderr)
    return "\n".join(filter(None, [result.text, *map(json.dumps, result.tool_calls)]))

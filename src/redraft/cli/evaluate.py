import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from redraft.cli.flags import (
    ROW_FORMATS,
    ClusterFlags,
    ModelFlags,
    Overwrite,
    PromptColumn,
    Raw,
    ResponseColumn,
    RunCode,
    SamplingFlags,
)
from redraft.errors import needs_extra, require
from redraft.utils.files import claim_output, replacing, write_json
from redraft.utils.identity import settings_identity

TASK_NAMES = "gsm8k, math, math500, minerva-algebra, asdiv, humaneval, mbpp, words or own"
GraderName = Annotated[
    str | None,
    Option(
        help="number, math, choice, label, exact, contains, overlap, code, or file.py:function.  "
        "[default: the one that fits your answers]"
    ),
]
# A run records these by what they came to, and not as they were typed.
RESOLVED_FLAGS = (
    "model", "revision", "drafter", "adapter", "device", "dtype", "quantize", "block_size", "attention",
    "grid",
)  # fmt: skip


@dataclass(frozen=True)
class TaskFlags:
    task: Annotated[str | None, Option(help=f"{TASK_NAMES}.  [default: own with --data, else words]")] = None
    data: Annotated[str | None, Option(help=f"In place of the task's hub dataset: {ROW_FORMATS}")] = None
    style: Annotated[str, Option(help="Whose prompts and shots: dmax or rdd.")] = "dmax"
    shots: Annotated[int | None, Option(help="Worked examples.  [default: the style's]")] = None
    shots_data: Annotated[str | None, Option(help="Where the worked examples come from.")] = None
    limit: Annotated[int | None, Option(help="Only the first so many questions.")] = None
    raw: Raw = False
    prompt_column: PromptColumn = None
    response_column: ResponseColumn = None
    run_code: RunCode = False
    grader: GraderName = None


def or_tiny(source: ModelFlags) -> ModelFlags:
    """For work that has a point only on a diffusion model, which the usual default is not."""
    if source.model is None:
        print("redraft: no --model given, so this is tiny, a toy that solves word problems.", file=sys.stderr)
    return replace(source, model=source.model or "tiny")


def evaluate(
    source: ModelFlags,
    task_flags: TaskFlags,
    sampling: SamplingFlags,
    cluster: ClusterFlags,
    decoder: Annotated[
        list[str] | None, Option(help="May be repeated. spd:threshold=0/0.5/0.9 is a sweep.")
    ] = None,
    output: Annotated[Path | None, Option(help="JSON to write, with every item. Rerun to resume.")] = None,
    report: Annotated[
        Path | None, Option(help="An HTML page to write, with the curves and every item.")
    ] = None,
    compare: Annotated[list[Path] | None, Option(help="An earlier --output to show beside these.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure accuracy and speed on a benchmark, or on your own questions."""
    from redraft.cli.progress import progress_bar
    from redraft.engine.options import parse_options
    from redraft.evaluation.report import page
    from redraft.evaluation.results import comparable_runs, results_of
    from redraft.evaluation.runs import Evaluation, sweep
    from redraft.evaluation.tasks import EvalConfig

    # All that can be refused is, before the model loads.
    task_name = task_flags.task or ("own" if task_flags.data else "words")
    config = EvalConfig(**asdict(replace(task_flags, task=task_name)))
    options, specs = parse_options(asdict(sampling)), decoder or []
    for spec in specs:
        sweep(spec)
    same_file = output and report and output.resolve() == report.resolve()
    require(not same_file, "--output and --report name the same file")
    with claim_output(output, overwrite), claim_output(report, overwrite):
        questions = config.questions()
        if any(item.grader.name == "math" for item in questions.items):
            with needs_extra("eval"):
                import_module("math_verify")
        questions.items[0].verdict("")  # a grader of the user's that fails does so now
        earlier = [run for path in compare or [] for run in comparable_runs(path, questions.items)]

        source = or_tiny(source) if config.task == "words" else source
        engine = settings_identity(source, RESOLVED_FLAGS) | settings_identity(cluster)
        engine["max_batch"] = source.max_batch
        evaluation = Evaluation(cluster.load(source), config, questions, specs, options, engine)
        journal = evaluation.journal(output, overwrite) if output else None
        with progress_bar() as bar:
            task = bar.add_task("", total=evaluation.size, completed=len(journal.rows) if journal else 0)
            runs = evaluation.run(
                journal, lambda decoder: bar.update(task, advance=1, description=decoder.name)
            )
        results = results_of(config, questions.items, runs, source.model)
        shown = results | {"runs": earlier + results["runs"]}
        # Neither takes its place until both are whole, or the first would stand in a rerun's way.
        with ExitStack() as drafts:
            if report:
                draft = drafts.enter_context(replacing(report, overwrite))
                draft.write_text(page(shown), encoding="utf-8", errors="replace")
            if output:
                write_json(output, results, overwrite)
        if journal:
            journal.discard()
    _print_summary(shown)


def _print_summary(results: dict[str, Any]) -> None:
    from redraft.cli.progress import print_table
    from redraft.evaluation.comparison import curves
    from redraft.evaluation.report import HEADINGS, remarks, table

    print_table(HEADINGS, table(results), words=2)
    for curve in curves(results):
        print(f"AUP {curve.area:.0f}: {curve.name}")
    print(*remarks(results), results["counting"], sep="\n")

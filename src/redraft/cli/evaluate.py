from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated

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
from redraft.files import check_output, replacing, write_json
from redraft.journal import Journal

TASK_NAMES = "gsm8k, math, math500, minerva-algebra, asdiv, humaneval, mbpp, words or own"


@dataclass(frozen=True)
class ExamFlags:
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


def evaluate(
    source: ModelFlags,
    asking: ExamFlags,
    sampling: SamplingFlags,
    cluster: ClusterFlags,
    decoder: Annotated[
        list[str] | None, Option(help="May be repeated. spd:threshold=0/0.5/0.9 is a sweep.")
    ] = None,
    output: Annotated[Path | None, Option(help="JSON to write, with every item. Rerun to resume.")] = None,
    report: Annotated[Path | None, Option(help="An HTML page to write, with the curves.")] = None,
    compare: Annotated[list[Path] | None, Option(help="An earlier --output to show beside these.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure accuracy and speed on a benchmark, or on your own questions."""
    from redraft.cli.progress import print_table, progress_bar
    from redraft.engine.options import parse_options
    from redraft.evaluation.report import HEADINGS, page, table
    from redraft.evaluation.runs import Evaluation, read_results, sweep
    from redraft.evaluation.tasks import Exam

    # All that can be refused is, before the model loads.
    exam = Exam(**asdict(replace(asking, task=asking.task or ("own" if asking.data else "words"))))
    options, specs = parse_options(asdict(sampling)), decoder or []
    for spec in specs:
        sweep(spec)
    require(not output or output != report, "--output and --report name the same file")
    for path in filter(None, (output, report)):
        check_output(path, overwrite)
    questions = exam.questions()
    earlier = [run for path in compare or [] for run in read_results(path, questions[1])["runs"]]
    if report or any(item.symbolic for item in questions[1]):
        with needs_extra("eval"):
            import_module("matplotlib" if report else "math_verify")

    evaluation = Evaluation(cluster.load(source), exam, questions, specs, options)
    journal = Journal(output, evaluation.identity(), overwrite) if output else None
    with progress_bar() as bar:
        task = bar.add_task("", total=evaluation.size, completed=len(journal.rows) if journal else 0)
        results = evaluation.run(
            journal, lambda decoder: bar.update(task, advance=1, description=decoder.name)
        )
    shown = results | {"runs": earlier + results["runs"]}
    # Neither takes its place until both are whole, or the first would stand in a rerun's way.
    with ExitStack() as drafts:
        if report:
            drafts.enter_context(replacing(report)).write_text(page(shown), encoding="utf-8")
        if output:
            write_json(output, results)
    if journal:
        journal.discard()
    print_table(HEADINGS, table(shown), words=2)
    print(f"{len(questions[1])} questions. {results['counting']}")
    if unfinished := sum(run["metrics"]["unfinished"] for run in results["runs"]):
        print(f"{unfinished} answers were cut off by --max-tokens.")

import sys
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from redraft.cli.evaluate import GraderName, or_tiny
from redraft.cli.flags import (
    ROW_FORMATS,
    ModelFlags,
    PromptColumn,
    Raw,
    ResponseColumn,
    RunCode,
    SamplingFlags,
)


def tune(
    data: Annotated[str, Option(help=f"A few hundred prompts, with answers or without: {ROW_FORMATS}")],
    source: ModelFlags,
    sampling: SamplingFlags,
    max_loss: Annotated[float, Option(min=0, help="Points of accuracy, or of agreement, to give up.")] = 1.0,
    by: Annotated[Literal["seconds", "forwards"], Option(help="What to spend least of.")] = "seconds",
    limit: Annotated[int, Option(min=1, help="Only the first so many rows.")] = 600,
    raw: Raw = False,
    prompt_column: PromptColumn = None,
    response_column: ResponseColumn = None,
    grader: GraderName = None,
    run_code: RunCode = False,
) -> None:
    """Find the fastest decoder that is safe on your prompts, and print its spec."""
    from redraft.engine.options import parse_options
    from redraft.evaluation.comparison import short_spec
    from redraft.evaluation.results import describe_graders, graders_of
    from redraft.evaluation.tasks import EvalConfig
    from redraft.evaluation.tune import careful_decoder, halves, tune

    options = parse_options(asdict(sampling) | {"seed": sampling.seed or 0})
    config = EvalConfig(
        "own",
        data,
        limit=limit,
        prompt_column=prompt_column,
        response_column=response_column,
        run_code=run_code,
        grader=grader,
    )
    every_row = config.rows()
    rows = every_row[:limit]
    halves(rows, max_loss)  # refuses too few before the model loads
    items = config.questions(every_row).items if grader or any(row.is_answered() for row in rows) else None
    if items:
        print(describe_graders(graders_of(items)), file=sys.stderr)
    llm = or_tiny(source).load()
    careful = short_spec(str(careful_decoder(llm)))
    print(
        f"Loss is in points of {'accuracy against' if items else 'agreement with'} {careful}.",
        file=sys.stderr,
    )
    best = None
    for trial in tune(llm, rows, items, options, max_loss, by, raw):
        print(
            f"{'held apart' if trial.held_apart else 'choosing':10}  {short_spec(str(trial.decoder)):28}"
            f"  loss {trial.loss:5.1f} +/- {trial.margin:3.1f}  {trial.tokens_per_forward:5.2f} a forward"
            f"  {trial.speed_up:.2f}x by {by}",
            file=sys.stderr,
        )
        if trial.held_apart and trial.loss <= max_loss:
            best = trial
    print(
        f"It lost {best.loss:.1f} points on the prompts held apart. "
        f"On others like them it may lose up to {best.loss + best.margin:.1f}; more prompts narrow that."
        if best
        else "Nothing faster stayed within the loss.",
        file=sys.stderr,
    )
    print(short_spec(str(best.decoder)) if best else careful)

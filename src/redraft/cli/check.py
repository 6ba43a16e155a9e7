from dataclasses import replace
from typing import Annotated

from typer import Argument

from redraft.cli.evaluate import or_tiny
from redraft.cli.flags import ModelFlags
from redraft.errors import require


def check(
    source: ModelFlags,
    name: Annotated[str | None, Argument(metavar="MODEL", help="A hub id or a folder.")] = None,
) -> None:
    """See in a minute whether a checkpoint is read rightly, and whether SPD is safe on it."""
    from redraft.evaluation.check import check

    require(not (name and source.model), "name the model once")
    failed = []
    for finding in check(or_tiny(replace(source, model=name or source.model)).load()):
        print(f"{'ok' if finding.healthy else 'BAD':4}{finding.name:10}{finding.detail}", flush=True)
        failed += [] if finding.healthy else [finding.name]
    require(not failed, f"bad {' and '.join(failed)}; see the health check in docs/evaluation.md")

import statistics
import time
from collections import deque
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redraft.cli.flags import ROW_FORMATS, Device, PromptColumn, ResponseColumn
from redraft.training.recipe import load_recipe

if TYPE_CHECKING:
    from redraft.training.trainer import Trainer


@dataclass(frozen=True)
class RecipeFlags:
    model: Annotated[str | None, Option(help="The checkpoint to start from.")] = None
    data: Annotated[str | None, Option(help=f"Rows with messages, or prompt and response: {ROW_FORMATS}")] = (
        None
    )
    output: Annotated[str | None, Option(help="The folder to write. Rerun to resume.")] = None
    objective: Annotated[
        str | None, Option(help="oput, masked, mdlm, uniform or dparallel.  [default: oput]")
    ] = None
    prompt_column: PromptColumn = None
    response_column: ResponseColumn = None
    validation_data: Annotated[str | None, Option(help="Rows to measure on at each save.")] = None
    learning_rate: Annotated[float | None, Option(help="[default: the objective's paper's]")] = None
    epochs: Annotated[float | None, Option(help="[default: 2]")] = None
    steps: Annotated[int | None, Option(help="In place of epochs.")] = None
    batch_size: Annotated[int | None, Option(help="Examples a step, over all processes.  [default: 8]")] = (
        None
    )
    micro_batch_size: Annotated[int | None, Option(help="Examples a forward.  [default: what fits]")] = None
    gradient_checkpointing: Annotated[bool | None, Option(help="[default: only if needed to fit]")] = None
    lora_rank: Annotated[int | None, Option(help="Train adapters of this rank; 0 trains everything.")] = None
    max_length: Annotated[int | None, Option(help="Longer examples are left out.  [default: 2048]")] = None
    rollout: Annotated[str | None, Option(help="argmax or sample.  [default: argmax]")] = None
    precision: Annotated[str | None, Option(help="auto, float32 or bfloat16 (mixed).")] = None
    save_every: Annotated[int | None, Option(help="In steps.  [default: 500]")] = None
    seed: Annotated[int | None, Option(help="[default: 0]")] = None
    device: Device = None


def train(
    flags: RecipeFlags,
    recipe: Annotated[Path | None, Option(help="A TOML file of settings. Flags win over it.")] = None,
) -> None:
    """Fine-tune a model. Under torchrun or accelerate launch, the processes share it with FSDP2."""
    settings = load_recipe(recipe, **asdict(flags))
    from redraft.training.trainer import Trainer

    trainer = Trainer(settings)
    if trainer.team.leads:
        _run_and_report(trainer)
    else:
        deque(trainer.run(), maxlen=0)
    trainer.team.disband()


def _run_and_report(trainer: "Trainer") -> None:
    from redraft.cli.progress import progress_bar
    from redraft.training.curves import recording

    losses: deque[float] = deque(maxlen=100)
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("", total=trainer.steps, completed=trainer.step)
        for progress in recording(trainer):
            losses.append(progress.loss)
            tokens += progress.tokens
            status = (
                f"loss {statistics.fmean(losses):.4f}, {tokens / (time.perf_counter() - start):,.0f} tokens/s"
            )
            bar.update(task, completed=progress.step, description=status)
            if progress.saved:
                scores = (
                    f"{name.replace('_', ' ')} {value:.4g}" for name, value in progress.validation.items()
                )
                checked = f"; validation {', '.join(scores)}" if progress.validation else ""
                bar.console.print(f"step {progress.step}: {status}{checked}", highlight=False, soft_wrap=True)
    bar.console.print(
        f"Wrote {trainer.recipe.output}, whose decoder is {trainer.decoder}", markup=False, soft_wrap=True
    )

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from redraft.cli.flags import ROW_FORMATS, Device, PromptColumn, ResponseColumn, Revision
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.recipe import load_recipe, read_settings
from redraft.utils.settings import build


@dataclass(frozen=True)
class RecipeFlags:
    model: Annotated[str | None, Option(help="The checkpoint to start from.")] = None
    revision: Revision = None
    data: Annotated[str | None, Option(help=f"Rows with messages, or prompt and response: {ROW_FORMATS}")] = (
        None
    )
    output: Annotated[str | None, Option(help="The folder to write. Rerun to resume.")] = None
    objective: Annotated[
        str | None,
        Option(help="oput, masked, mdlm, uniform, dparallel, denoise or drafter.  [default: what fits]"),
    ] = None
    prompt_column: PromptColumn = None
    response_column: ResponseColumn = None
    own_prompts: Annotated[
        int | None,
        Option(help="For a drafter: prompts that the model writes.  [default: 8000 without --data]"),
    ] = None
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
    """Fine-tune a model, or train a drafter for it. Under torchrun, the processes share the work."""
    values = read_settings(recipe, **asdict(flags))
    if values.get("objective") == "drafter":
        raise Exit(_train_drafter(build(DrafterRecipe, values, "drafter setting")))
    settings = load_recipe(recipe, **asdict(flags))
    from redraft.cli.progress import progress_bar
    from redraft.training.launch import launch
    from redraft.training.trainer import Trainer

    raise Exit(launch(Trainer, settings, progress_bar()))


def _train_drafter(settings: DrafterRecipe) -> int:
    from redraft.cli.progress import progress_bar
    from redraft.training.drafter.trainer import DrafterTrainer
    from redraft.training.launch import launch

    return launch(partial(DrafterTrainer, new_bar=progress_bar), settings, progress_bar())

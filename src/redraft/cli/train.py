import statistics
import time
from collections import deque
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli.flags import Device
from redraft.training.recipe import load_recipe


def train(
    recipe: Annotated[Path | None, Option(help="A TOML file of settings. Flags win over it.")] = None,
    model: Annotated[str | None, Option(help="The checkpoint to start from.")] = None,
    data: Annotated[str | None, Option(help="JSONL rows with messages, or prompt and response.")] = None,
    output: Annotated[str | None, Option(help="The folder to write. Rerun to resume.")] = None,
    objective: Annotated[str | None, Option(help="oput or masked.  [default: oput]")] = None,
    validation_data: Annotated[str | None, Option(help="Rows to measure the loss on at each save.")] = None,
    learning_rate: Annotated[float | None, Option(help="[default: 2e-6 for oput, 1e-5 for masked]")] = None,
    epochs: Annotated[float | None, Option(help="[default: 2]")] = None,
    steps: Annotated[int | None, Option(help="In place of epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="[default: 8]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    device: Device = None,
) -> None:
    """Fine-tune a model with OPUT or the masked loss."""
    settings = load_recipe(
        recipe, model=model, data=data, output=output, objective=objective, validation_data=validation_data,
        learning_rate=learning_rate, epochs=epochs, steps=steps, batch_size=batch_size, seed=seed,
        device=device,
    )  # fmt: skip
    from redraft.cli.progress import progress_bar
    from redraft.training.trainer import Trainer

    trainer = Trainer(settings)
    losses: deque[float] = deque(maxlen=100)
    tokens, start = 0, time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("", total=trainer.steps, completed=trainer.step)
        for progress in trainer.run():
            losses.append(progress.loss)
            tokens += progress.tokens
            status = (
                f"loss {statistics.fmean(losses):.4f}, {tokens / (time.perf_counter() - start):,.0f} tokens/s"
            )
            bar.update(task, completed=progress.step, description=status)
            if progress.saved:
                checked = (
                    "" if progress.validation_loss is None else f", validation {progress.validation_loss:.4f}"
                )
                bar.console.print(f"step {progress.step}: {status}{checked}", highlight=False)
    bar.console.print(
        f"Wrote {settings.output}, whose decoder is {trainer.decoder}", markup=False, soft_wrap=True
    )

"""A run's curves, for TensorBoard."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from redraft.training.output import CURVES_FOLDER
from redraft.training.trainer import Progress, Trainer


def recording(trainer: Trainer) -> Iterator[Progress]:
    """`trainer.run`, which writes curves on the way if TensorBoard is installed."""
    if not find_spec("tensorboard"):
        yield from trainer.run()
        return
    from torch.utils.tensorboard import SummaryWriter

    # A resumed run replaces whatever was drawn after its last save.
    with SummaryWriter(
        str(Path(trainer.recipe.output) / CURVES_FOLDER), purge_step=trainer.step + 1
    ) as writer:
        for progress in trainer.run():
            writer.add_scalar("loss", progress.loss, progress.step)
            writer.add_scalar("learning_rate", trainer.optimizer.rate(progress.step - 1), progress.step)
            for name, value in progress.validation.items():
                writer.add_scalar(f"validation/{name}", value, progress.step)
            yield progress

"""A run's curves, for TensorBoard."""

import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from redraft.training.loop import Progress, TrainingLoop
from redraft.training.state import CURVES_FOLDER


def recording(trainer: TrainingLoop[Any]) -> Iterator[Progress]:
    """`trainer.run`, which writes curves on the way if TensorBoard is installed."""
    if not find_spec("tensorboard"):
        yield from trainer.run()
        return
    # Not `SummaryWriter`, whose thread meets a full disk with a traceback.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder = trainer.output / CURVES_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.6f}").open("wb") as file:

        def record(**fields: Any) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        record(file_version="brain.Event:2")
        # A resumed run replaces whatever was drawn after its last save.
        record(step=trainer.step + 1, session_log={"status": "START"})
        for progress in trainer.run():
            values = {"loss": progress.loss, "learning_rate": trainer.optimizer.rate(progress.step - 1)}
            values |= {f"validation/{name}": value for name, value in progress.validation.items()}
            points = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
            record(step=progress.step, summary={"value": points})
            yield progress

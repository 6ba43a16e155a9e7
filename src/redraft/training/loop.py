"""The loop that every kind of training shares: optimizer steps, saving, resuming and stopping early."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from redraft.errors import require
from redraft.training.optimizer import Optimizer
from redraft.training.parallel_context import ParallelContext
from redraft.training.settings import LoopSettings
from redraft.training.state import load_state, require_same_run, run_identity, save_state
from redraft.utils.devices import has_fast_bfloat16

Settings = TypeVar("Settings", bound=LoopSettings)


class Progress(NamedTuple):
    step: int
    loss: float
    tokens: int
    saved: bool
    validation: dict[str, float]


class TrainingLoop(ABC, Generic[Settings]):
    """A subclass's constructor calls this one, then `open_output`, and, once it has a model, `start`."""

    OWN_FOLDERS: ClassVar[tuple[str, ...]] = ()  # what the run may write in its output before its first save

    def __init__(self, recipe: Settings, parallel: ParallelContext | None = None) -> None:
        self.recipe, self.parallel = recipe, parallel or ParallelContext(recipe.device)
        self.output = Path(recipe.output)
        automatic = recipe.precision == "auto"
        self.mixed = has_fast_bfloat16(self.parallel.device) if automatic else recipe.precision == "bfloat16"
        self.resumed = load_state(self.output, self.OWN_FOLDERS)
        self.step = 0
        self.stop_requested = False  # set it to have `run` save and return after the step under way

    def open_output(self, **contents: object) -> None:
        """Refuses an output that holds anything but this same run.

        `contents` are digests of the model and the data. Each stands in for any setting of its name.
        """
        self.identity = run_identity(self.recipe, contents)
        if self.resumed:
            require_same_run(self.resumed, self.recipe, self.identity)

    def start(self, parameters: dict[str, nn.Parameter], steps: int) -> None:
        """Sets up the optimizer, and takes it and `parameters` to the last save, if there is one."""
        self.steps = steps
        self.optimizer = Optimizer(parameters, self.recipe, steps)
        if self.resumed:
            self.step = self.resumed["step"]
            self.optimizer.restore(self.resumed)
        self.resumed = None  # it maps a file that the next save replaces

    @abstractmethod
    def accumulate_gradients(self) -> tuple[Tensor, int]:
        """Runs batch `self.step`. Returns this process's part of its mean loss, and all of its tokens."""

    @abstractmethod
    def collect_weights(self) -> dict[str, Tensor]:
        """What `write_checkpoint` needs, through `parallel.collect`. Every process calls it."""

    @abstractmethod
    def write_checkpoint(self, weights: Mapping[str, Tensor]) -> None:
        """Writes the product in `self.output`. Only the first process calls it."""

    def validate(self) -> dict[str, float]:
        """Scores to report at each save. Every process calls it."""
        return {}

    @abstractmethod
    def closing_report(self) -> list[str]:
        """The lines that end a finished run. Every process calls it, and the first one's are shown."""

    def run(self) -> Iterator[Progress]:
        if self.step >= self.steps:
            self.save()  # a crash may have come between the last state and its checkpoint
        stopping = False
        while self.step < self.steps and not stopping:
            mean_loss, tokens = self.train_step()
            stopping = self.parallel.any(self.stop_requested)
            saving = stopping or self.step % self.recipe.save_every == 0 or self.step == self.steps
            if saving:
                self.save()
            validation = self.validate() if saving and not stopping else {}
            yield Progress(self.step, mean_loss, tokens, saving, validation)

    def train_step(self) -> tuple[float, int]:
        own_loss, tokens = self.accumulate_gradients()
        norm, mean_loss = self.optimizer.clip(), self.parallel.total(own_loss.detach()).item()
        _require_finite(math.isfinite(mean_loss + norm), "the loss is", self.step + 1)
        self.optimizer.step(self.step)
        self.step += 1
        return mean_loss, tokens

    @torch.no_grad()
    def save(self) -> None:
        weights = self.collect_weights()
        state = {"step": self.step} | self.optimizer.collect(self.parallel)
        with self.parallel.leader_only() as leads:
            if leads:
                finite = all(tensor.isfinite().all() for tensor in weights.values())
                _require_finite(finite, "the weights are", self.step)
                save_state(self.output, self.identity, state)
                self.write_checkpoint(weights)


def _require_finite(finite: bool, what: str, step: int) -> None:
    require(finite, f"{what} not finite at step {step}; the last save is kept. Lower learning_rate")

"""The training loop, for every objective and family."""

import math
import os
import zlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redraft.decoding import parse_decoder
from redraft.devices import has_fast_bfloat16, usable_memory
from redraft.errors import require
from redraft.models.checkpoint import Checkpoint, open_checkpoint, with_traits
from redraft.models.layout import published_tensors
from redraft.models.loader import build_empty
from redraft.models.weights import StoredWeights, Weights
from redraft.training import output
from redraft.training.batch import Noised
from redraft.training.data import BatchOrder, read_examples
from redraft.training.lesson import Lessons
from redraft.training.loss import LOGITS_AT_ONCE, loss
from redraft.training.memory import Budget
from redraft.training.optimizer import Optimizer
from redraft.training.recipe import Recipe
from redraft.training.student import Student, held_dtype
from redraft.training.team import Team
from redraft.training.validation import decode_and_score

LEARNT_DECODERS = {"oput": "spd:threshold=0.5", "uniform": "spd:threshold=0.5", "dparallel": "entropy"}


class Progress(NamedTuple):
    step: int
    loss: float
    tokens: int
    saved: bool
    validation: dict[str, float]


class Trainer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.team = recipe, Team(recipe.device)
        self.source, weights = self.open_source()
        self.stored_dtype = weights.dtype
        best = LEARNT_DECODERS.get(recipe.objective, self.source.family.safe_decoder)
        self.decoder = str(parse_decoder(recipe.decoder or ("redraft" if max(recipe.windows) > 1 else best)))
        self.examples = read_examples(recipe.data, recipe, self.source)
        self.held_out = []
        if recipe.validation_data:
            self.held_out = read_examples(
                recipe.validation_data, recipe, self.source, recipe.validation_count
            )
        self.data_digest = zlib.crc32(np.concatenate([example.tokens for example in self.examples]).data)
        state = output.load_state(recipe, self.data_digest)
        self.order = BatchOrder(self.examples, recipe.batch_size, recipe.copies, recipe.seed)
        self.steps = recipe.steps or max(math.ceil(recipe.epochs * self.order.per_epoch), 1)

        mixed = (
            has_fast_bfloat16(self.team.device)
            if recipe.precision == "auto"
            else recipe.precision != "float32"
        )
        self.budget = self._budget(weights, mixed)
        self.plan = self.budget.plan()
        self.student = Student(
            self.source, weights, recipe, self.team, mixed, self.plan.gradient_checkpointing
        )
        self.lessons = Lessons(recipe, self.source, self.student, self.team, self.plan.micro_batch_size)
        self.optimizer = Optimizer(self.student.trained(), recipe, self.steps)
        self.step = state["step"] if state else 0
        if state:
            self.optimizer.restore(state)

    def open_source(self) -> tuple[Checkpoint, Weights]:
        recipe, source = self.recipe, open_checkpoint(self.recipe.model, with_code=True)
        require(
            source.config.mask_id is not None, f"{source.name} is autoregressive; run redraft convert first"
        )
        block_size = recipe.block_size or source.record.get("training_block_size")
        config = with_traits(source.config, {"block_size": block_size, "attention": recipe.attention})
        require(config.attention != "full" or recipe.windows == (1,), "windows needs a block-causal model")
        return replace(source, config=config), StoredWeights(source.folder)

    def run(self) -> Iterator[Progress]:
        if self.step >= self.steps:
            self.save()  # a crash may have come between the last state and its checkpoint
        while self.step < self.steps:
            mean_loss, tokens = self.train_step()
            saving = self.step % self.recipe.save_every == 0 or self.step == self.steps
            if saving:
                self.save()
            yield Progress(
                self.step, mean_loss, tokens, saving, self.validate() if saving and self.held_out else {}
            )

    def train_step(self) -> tuple[float, int]:
        indices, team = self.order[self.step], self.team
        total = torch.zeros((), device=team.device)
        for noised in self.lessons.micro_batches(
            self.examples, indices, self.step, self.recipe.block_sizes(self.step)
        ):
            part = self._loss(noised) / len(indices)
            (part * team.size).backward()  # FSDP takes the mean of the processes' gradients
            total += part.detach()
        norm, mean_loss = self.optimizer.clip(), team.total(total).item()
        self._require_finite(math.isfinite(mean_loss + norm), "the loss is", self.step + 1)
        self.optimizer.step(self.step)
        self.step += 1
        return mean_loss, int(self.order.lengths[indices].sum())

    def validate(self) -> dict[str, float]:
        scores = {"loss": self.validation_loss()}
        with self.team.leader_only() as leads:
            if leads:
                scores |= decode_and_score(self.recipe.output, self.held_out, self.team.device)
        return scores

    @torch.no_grad()
    def validation_loss(self) -> float:
        """The objective at the model's own block size, under the same noise every time."""
        order = BatchOrder(self.held_out, self.recipe.batch_size, self.recipe.copies, 0)
        total = torch.zeros((), device=self.team.device)
        for index in range(order.per_epoch):
            for noised in self.lessons.micro_batches(self.held_out, order[index], 0, ()):
                total += self._loss(noised)
        return self.team.total(total).item() / len(order.lengths)

    @torch.no_grad()
    def save(self) -> None:
        merged = {
            key: self.team.collect(
                tensor, torch.float32 if key.endswith("expert_bias") else self.stored_dtype
            )
            for key, tensor in self.student.merged()
        }
        state = {"step": self.step} | self.optimizer.collect(self.team)
        with self.team.leader_only() as leads:
            if leads:
                self._require_finite(
                    all(each.isfinite().all() for each in merged.values()), "the weights are", self.step
                )
                output.save_state(self.recipe, self.data_digest, state)
                tensors = published_tensors(
                    build_empty(self.student.model.config), self.source.family.names, merged
                )
                output.save_checkpoint(tensors, self.source, Path(self.recipe.output), self._record())

    def _loss(self, noised: list[Noised]) -> Tensor:
        return self.student(partial(loss, examples=noised, recipe=self.recipe))

    def _require_finite(self, finite: bool, what: str, step: int) -> None:
        require(finite, f"{what} not finite at step {step}; the last save is kept. Lower learning_rate")

    def _budget(self, weights: Weights, mixed: bool) -> Budget:
        recipe, config, device = self.recipe, self.source.config, self.team.device
        longest = int(self.order.lengths.max()) + recipe.eos_tokens + config.block_size * max(recipe.windows)
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1
        positions = longest + recipe.canvas if config.attention == "full" else 2 * longest
        return Budget(
            config, recipe, positions,
            frozen_bytes=held_dtype(replace(recipe, lora_rank=1), weights, mixed).itemsize,
            activation_bytes=2 if mixed else 4,
            logits_at_once=min(LOGITS_AT_ONCE[device.type], recipe.batch_size * longest * config.vocab_size),
            dense_scores=device.type != "cuda",
            processes=self.team.size,
            free=self.team.least(usable_memory(device) // neighbours),  # so that all make the same plan
        )  # fmt: skip

    def _record(self) -> dict[str, Any]:
        paths = ("model", "data", "output", "validation_data")  # they would leak the trainer's folders
        settings = {key: value for key, value in asdict(self.recipe).items() if key not in paths}
        run = {"source": self.source.name, "examples": len(self.examples)} | settings | {"steps": self.step}
        return {"decoder": self.decoder, "training": [*self.source.record.get("training", []), run]}

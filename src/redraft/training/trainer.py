"""Fine-tunes a diffusion model, for every objective and family."""

import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redraft.decoding import parse_decoder
from redraft.devices import usable_memory
from redraft.errors import require
from redraft.models.checkpoint import Checkpoint, open_checkpoint, with_traits
from redraft.models.layout import published_tensors
from redraft.models.loader import build_empty
from redraft.models.weights import StoredWeights, Weights
from redraft.training.batch import Noised
from redraft.training.data import BatchOrder, read_examples
from redraft.training.lesson import Lessons
from redraft.training.loop import TrainingLoop
from redraft.training.loss import LOGITS_AT_ONCE, loss
from redraft.training.memory import Budget
from redraft.training.output import save_checkpoint
from redraft.training.recipe import Recipe
from redraft.training.student import Student, held_dtype
from redraft.training.team import Team
from redraft.training.validation import decode_and_score

LEARNT_DECODERS = {"oput": "spd:threshold=0.5", "uniform": "spd:threshold=0.5", "dparallel": "entropy"}


class Trainer(TrainingLoop[Recipe]):
    def __init__(self, recipe: Recipe, team: Team | None = None) -> None:
        super().__init__(recipe, team)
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
        self.open_output(data=zlib.crc32(np.concatenate([example.tokens for example in self.examples]).data))
        self.order = BatchOrder(self.examples, recipe.batch_size, recipe.copies, recipe.seed)

        self.budget = self._budget(weights, self.mixed)
        self.plan = self.budget.plan()
        self.student = Student(
            self.source, weights, recipe, self.team, self.mixed, self.plan.gradient_checkpointing
        )
        self.lessons = Lessons(recipe, self.source, self.student, self.team, self.plan.micro_batch_size)
        steps = recipe.steps or max(math.ceil(recipe.epochs * self.order.per_epoch), 1)
        self.start(self.student.trained(), steps)

    def open_source(self) -> tuple[Checkpoint, Weights]:
        recipe, source = self.recipe, open_checkpoint(self.recipe.model, with_code=True)
        require(
            source.config.mask_id is not None, f"{source.name} is autoregressive; run redraft convert first"
        )
        block_size = recipe.block_size or source.record.get("training_block_size")
        config = with_traits(source.config, {"block_size": block_size, "attention": recipe.attention})
        require(config.attention != "full" or recipe.windows == (1,), "windows needs a block-causal model")
        return replace(source, config=config), StoredWeights(source.folder)

    def accumulate_gradients(self) -> tuple[Tensor, int]:
        indices, team = self.order[self.step], self.team
        total = torch.zeros((), device=team.device)
        for noised in self.lessons.micro_batches(
            self.examples, indices, self.step, self.recipe.block_sizes(self.step)
        ):
            part = self._loss(noised) / len(indices)
            (part * team.size).backward()  # FSDP takes the mean of the processes' gradients
            total += part.detach()
        return total, int(self.order.lengths[indices].sum())

    def validate(self) -> dict[str, float]:
        if not self.held_out:
            return {}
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

    def collect_weights(self) -> dict[str, Tensor]:
        return {
            key: self.team.collect(
                tensor, torch.float32 if key.endswith("expert_bias") else self.stored_dtype
            )
            for key, tensor in self.student.merged()
        }

    def write_checkpoint(self, weights: Mapping[str, Tensor]) -> None:
        tensors = published_tensors(build_empty(self.student.model.config), self.source.family.names, weights)
        save_checkpoint(tensors, self.source, self.output, self._record())

    def closing_report(self) -> list[str]:
        return [f"Wrote {self.recipe.output}, whose decoder is {self.decoder}"]

    def _loss(self, noised: list[Noised]) -> Tensor:
        return self.student(partial(loss, examples=noised, recipe=self.recipe))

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
        paths = ("model", "data", "output", "validation_data", "given")
        settings = {key: value for key, value in asdict(self.recipe).items() if key not in paths}
        run = {"source": self.source.name, "examples": len(self.examples)} | settings | {"steps": self.step}
        return {"decoder": self.decoder, "training": [*self.source.record.get("training", []), run]}

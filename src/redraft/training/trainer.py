"""Fine-tunes a diffusion model, for every objective and family."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redraft.checkpoint.checkpoint import RECORD_FILE, Checkpoint, describe_checkpoint
from redraft.checkpoint.draft_adapter import takes_draft_adapter
from redraft.checkpoint.identity import model_identity
from redraft.checkpoint.layout import published_tensors
from redraft.checkpoint.model_loader import build_empty
from redraft.checkpoint.weights import StoredWeights, Weights
from redraft.errors import require
from redraft.models.families.standard import UNUSED
from redraft.training import version1
from redraft.training.batch import Noised
from redraft.training.comparison import (
    autoregressive_loss,
    describe_comparison,
    draw_tokens,
    next_token_losses,
)
from redraft.training.data import BatchOrder, Example, read_examples, read_version_1_examples
from redraft.training.loop import TrainingLoop
from redraft.training.loss import LOGITS_AT_ONCE, loss
from redraft.training.memory import Budget
from redraft.training.micro_batcher import MicroBatcher
from redraft.training.output import save_checkpoint
from redraft.training.parallel_context import ParallelContext
from redraft.training.recipe import OBJECTIVE_DEFAULTS, Recipe
from redraft.training.source import (
    decoder_for_result,
    settle_tied_head,
    with_family_settings,
    with_fitting_objective,
    with_target_traits,
)
from redraft.training.trainable_model import TrainableModel, held_dtype
from redraft.training.validation import decode_and_score
from redraft.utils.devices import usable_memory
from redraft.utils.files import read_json
from redraft.utils.identity import DIGEST_PREFIX


class Trainer(TrainingLoop[Recipe]):
    def __init__(self, recipe: Recipe, parallel: ParallelContext | None = None) -> None:
        super().__init__(recipe, parallel)
        saved = self.resumed or {}
        earlier = saved.get("identity", {})
        self.source = self.describe_source()
        self.target = with_target_traits(self.source, recipe)
        recipe = with_family_settings(recipe, self.target)
        if earlier.get("objective") in OBJECTIVE_DEFAULTS and "objective" not in recipe.given:
            self.recipe = recipe = recipe.with_objective(earlier["objective"])
        else:
            self.recipe = recipe = with_fitting_objective(recipe, self.source, self.target)
        self.decoder = str(decoder_for_result(recipe, self.target))

        data = self._read_data(earlier.get("data"))
        self.order = BatchOrder(self.examples, recipe.batch_size, recipe.copies, recipe.seed)
        steps = recipe.steps or max(math.ceil(recipe.epochs * self.order.per_epoch), 1)
        if not self.source.downloaded:
            self._budget(self.source.declared_dtype).plan()  # refuses a run that cannot fit
        weights = self.open_weights()
        self.open_output(data=data, **model_identity(self.target))
        self._load_model(weights, head_was_trained_apart="head.weight" in saved.get("model", {}))

        # Until `start`, the model is still the source, even if the run is being resumed.
        configs = (self.source.config, self.target.config)
        self.draws = draw_tokens(self.held_out or self.examples, configs, steps * recipe.batch_size)
        self.source_losses = self._next_token_losses(self.source)
        self.source_causal_loss = self._causal_loss()
        self.scores: dict[str, float] = {}  # the latest validation's
        self.start(self.trainable.trained(), steps)
        if saved.get("format_version") == 1 and recipe.lora_rank:
            weights_now = self.collect_weights()
            with self.parallel.leader_only() as leads:
                if leads:
                    version1.require_same_base(self._published(weights_now), self.output, self.step)

    def describe_source(self) -> Checkpoint:
        """A trait that the source leaves open is the recipe's, or else the one that this run began with."""
        chosen = {key: value for key, value in asdict(self.recipe).items() if value is not None}
        assumed = read_json(self.output / RECORD_FILE) | chosen
        return describe_checkpoint(
            self.recipe.model, with_code=True, revision=self.recipe.revision, assumed=assumed
        )

    def open_weights(self) -> Weights:
        return StoredWeights(self.source.with_weights().folder)

    def _read_data(self, saved_digest: object) -> object:
        """Returns the examples' digest."""
        recipe = self.recipe
        self.held_out = (
            self._read(recipe.validation_data, recipe.validation_count) if recipe.validation_data else []
        )
        if isinstance(saved_digest, int):  # the run began with a checksum, and goes on reading as it did then
            self.examples = read_version_1_examples(recipe.data, recipe, self.target)
            return version1.data_checksum(self.examples)
        self.examples = self._read(recipe.data)
        digest = hashlib.sha256()
        for tokens, *bounds in self.examples:
            digest.update(repr([len(tokens), *bounds]).encode() + tokens.tobytes())
        return DIGEST_PREFIX + digest.hexdigest()

    def _read(self, data: str, most: int | None = None) -> list[Example]:
        examples = read_examples(data, self.recipe, self.target, most)
        config = self.target.config
        if config.shift or config.causal_context:  # no row comes before a text's first token to predict it
            examples = [
                example._replace(prompt_length=max(example.prompt_length, 1))
                for example in examples
                if len(example.tokens) > 1
            ]
            require(examples, f"{data} has no text of more than one token")
        return examples

    def _load_model(self, weights: Weights, head_was_trained_apart: bool) -> None:
        recipe, stored = self.recipe, set(weights.shapes)
        self.unused: dict[str, Tensor] = {}  # such as a vision tower, which the output keeps as it is
        if isinstance(weights, StoredWeights):
            prefixes = self.source.family.names.get(UNUSED, ()) if self.parallel.leads else ()
            self.unused = {name: weights.read(name) for name in stored if name.startswith(prefixes)}
            self.target = settle_tied_head(self.target, weights, head_was_trained_apart)
        self.stored_dtype, self.head_copies = weights.dtype, stored - weights.shapes.keys()
        self.budget = self._budget(weights.dtype)
        self.plan = self.budget.plan()
        self.trainable = TrainableModel(
            self.target, weights, recipe, self.parallel, self.mixed, self.plan.gradient_checkpointing
        )
        self.micro_batcher = MicroBatcher(
            recipe, self.target, self.trainable, self.parallel, self.plan.micro_batch_size
        )

    def accumulate_gradients(self) -> tuple[Tensor, int]:
        indices, parallel = self.order[self.step], self.parallel
        total = torch.zeros((), device=parallel.device)
        for noised in self.micro_batcher.micro_batches(
            self.examples, indices, self.step, self.recipe.block_sizes(self.step)
        ):
            part = self._loss(noised) / len(indices)
            (part * parallel.size).backward()  # FSDP takes the mean of the processes' gradients
            total += part.detach()
        return total, int(self.order.lengths[indices].sum())

    def validate(self) -> dict[str, float]:
        if not self.held_out:
            return {}
        self.scores = {"loss": self.validation_loss()} | self._decode(self.output, self.target)
        return self.scores

    @torch.no_grad()
    def validation_loss(self) -> float:
        """The objective at the model's own block size, under the same noise every time."""
        order = BatchOrder(self.held_out, self.recipe.batch_size, self.recipe.copies, 0)
        total = torch.zeros((), device=self.parallel.device)
        for index in range(order.per_epoch):
            for noised in self.micro_batcher.micro_batches(self.held_out, order[index], 0, ()):
                total += self._loss(noised)
        return self.parallel.total(total).item() / len(order.lengths)

    @torch.no_grad()
    def collect_weights(self) -> dict[str, Tensor]:
        return {
            key: self.parallel.collect(
                tensor, torch.float32 if key.endswith("expert_bias") else self.stored_dtype
            )
            for key, tensor in self.trainable.merged()
        }

    def write_checkpoint(self, weights: Mapping[str, Tensor]) -> None:
        save_checkpoint(self._published(weights), self.target, self.output, self._record())

    def closing_report(self) -> list[str]:
        before, after = self.source_losses, self._next_token_losses(self.target)
        others = {name: (self.source_causal_loss[name], new) for name, new in self._causal_loss().items()}
        if self.held_out:
            now = self.scores or self.validate()
            others |= {
                name: (old, now[name]) for name, old in self._decode(self.source.folder, self.source).items()
            }
        data = "the validation data" if self.held_out else "the training data"
        stale = f"; any draft adapter of {self.source.name} fits only the old weights, and is left out"
        return [
            f"Wrote {self.recipe.output}, whose decoder is {self.decoder}"
            + stale * takes_draft_adapter(self.source),
            *describe_comparison(f"{self.source.name}, on {data}", before, after, others),
        ]

    def _next_token_losses(self, checkpoint: Checkpoint) -> Tensor:
        return next_token_losses(self.trainable, checkpoint.config, self.draws, self.plan.micro_batch_size)

    def _causal_loss(self) -> dict[str, float]:
        """Of a model that also decodes autoregressively."""
        if not (self.source.config.causal_context and self.source.config.seeded):
            return {}
        return {
            "autoregressive loss": autoregressive_loss(self.trainable, self.draws, self.plan.micro_batch_size)
        }

    def _decode(self, folder: Path, checkpoint: Checkpoint) -> dict[str, float]:
        with self.parallel.leader_only() as leads:
            return (
                decode_and_score(folder, checkpoint.config, self.held_out, self.parallel.device)
                if leads
                else {}
            )

    def _published(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = published_tensors(
            build_empty(self.trainable.model.config), self.source.family.names, weights
        )
        return tensors | self.unused | dict.fromkeys(self.head_copies, weights["head.weight"])

    def _loss(self, noised: list[Noised]) -> Tensor:
        return self.trainable(partial(loss, examples=noised, recipe=self.recipe))

    def _budget(self, stored_dtype: torch.dtype) -> Budget:
        recipe, config, device, mixed = self.recipe, self.target.config, self.parallel.device, self.mixed
        longest = int(self.order.lengths.max()) + recipe.eos_tokens + config.block_size * max(recipe.windows)
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1
        positions = longest + recipe.canvas if config.attention == "full" else 2 * longest
        return Budget(
            config, recipe, positions,
            frozen_bytes=held_dtype(replace(recipe, lora_rank=1), stored_dtype, mixed).itemsize,
            activation_bytes=2 if mixed else 4,
            logits_at_once=min(LOGITS_AT_ONCE[device.type], recipe.batch_size * longest * config.vocab_size),
            dense_scores=device.type != "cuda",
            processes=self.parallel.size,
            free=self.parallel.least(usable_memory(device) // neighbours),  # so that all make the same plan
        )  # fmt: skip

    def _record(self) -> dict[str, Any]:
        # Paths would leak the trainer's folders.
        left_out = ("model", "data", "output", "validation_data", "given")
        settings = {key: value for key, value in asdict(self.recipe).items() if key not in left_out}
        run = {"source": self.source.name, "examples": len(self.examples)} | settings | {"steps": self.step}
        return {"decoder": self.decoder, "training": [*self.source.record.get("training", []), run]}

"""The training loop, for every objective and family."""

import logging
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redraft.decoding import parse_decoder
from redraft.devices import has_fast_bfloat16, pick_device
from redraft.errors import require
from redraft.models.checkpoint import open_checkpoint
from redraft.models.loader import load_model
from redraft.models.transformer import Transformer
from redraft.models.weights import StoredWeights
from redraft.rows import read_rows
from redraft.training import objectives, output
from redraft.training.batch import Noised, collate
from redraft.training.data import BatchOrder, Example, encode_example
from redraft.training.recipe import Recipe

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    step: int
    loss: float
    tokens: int
    saved: bool
    validation_loss: float | None


class Trainer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.source = source = open_checkpoint(recipe.model)
        require(
            source.config.mask_id is not None, f"{source.name} is autoregressive; train a diffusion model"
        )
        best = "spd:threshold=0.5" if recipe.objective == "oput" else source.family.safe_decoder
        self.decoder = str(parse_decoder(recipe.decoder or best))
        self.examples = self._read_examples(recipe.data)
        self.validation = self._read_examples(recipe.validation_data) if recipe.validation_data else []
        self.data_digest = zlib.crc32(np.concatenate([example.tokens for example in self.examples]).data)
        state = output.load_state(recipe, self.data_digest)
        self.order = BatchOrder(self.examples, recipe.batch_size, recipe.copies, recipe.seed)
        self.steps = recipe.steps or max(math.ceil(recipe.epochs * self.order.per_epoch), 1)

        self.device = pick_device(recipe.device)
        self.mixed = (
            has_fast_bfloat16(self.device) if recipe.precision == "auto" else recipe.precision != "float32"
        )
        weights = StoredWeights(source.folder)
        self.stored_dtype = weights.dtype
        # Float32 masters: a learning rate of 2e-6 would vanish in bfloat16.
        self.model = load_model(source.config, source.family.names, weights, self.device, torch.float32)
        self.optimizers = _optimizers(self.model, recipe)
        self.step = state["step"] if state else 0
        if state:
            self.model.load_state_dict(state["model"])
            for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
        if recipe.compile:
            for layer in self.model.layers:
                layer.compile(dynamic=True)

    def run(self) -> Iterator[Progress]:
        if self.step >= self.steps:
            self._save_checkpoint()  # a crash may have come between the last state and its checkpoint
        while self.step < self.steps:
            loss, tokens = self._train_step()
            self.step += 1
            saving = self.step % self.recipe.save_every == 0 or self.step == self.steps
            if saving:
                self._save_state()
            yield Progress(
                self.step, loss, tokens, saving, self.validate() if saving and self.validation else None
            )

    def _train_step(self) -> tuple[float, int]:
        recipe, indices = self.recipe, self.order[self.step]
        noised = self._noise(self.examples, indices, self.step, recipe.block_sizes(self.step))
        loss = self._loss(noised) / len(noised)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip or math.inf)
        require(
            math.isfinite(loss.item() + norm.item()),
            f"the loss is not finite at step {self.step + 1}; the last save is kept. Lower learning_rate",
        )
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = recipe.learning_rate * _rate_factor(recipe, self.step, self.steps)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item(), sum(len(example.clean) for example in noised)

    @torch.no_grad()
    def validate(self) -> float:
        """The objective at the model's own block size, under the same noise every time."""
        order = BatchOrder(self.validation, self.recipe.batch_size, self.recipe.copies, 0)
        batches = (self._noise(self.validation, order[index], 0, ()) for index in range(order.per_epoch))
        return sum(self._loss(noised).item() for noised in batches) / len(order.lengths)

    def _loss(self, noised: Sequence[Noised]) -> Tensor:
        with self._autocast():
            return objectives.loss(self.model, collate(noised, self.model.config, self.device))

    def _noise(
        self, examples: Sequence[Example], indices: np.ndarray, step: int, block_sizes: Sequence[int]
    ) -> list[Noised]:
        recipe, config = self.recipe, self.source.config
        chosen = [examples[index % len(examples)] for index in indices]
        rngs = [np.random.default_rng([recipe.seed, step, index]) for index in indices]
        longest_reply = max(len(example.tokens) - example.prompt_length for example in chosen)
        noised = []
        for example, rng in zip(chosen, rngs, strict=True):
            grid = config.block_grid(
                example.prompt_length, int(rng.choice(block_sizes or [config.block_size]))
            )
            # A bidirectional model sees its canvas's length, so it must learn to fill one with end tokens.
            end = example.prompt_length + longest_reply if config.attention == "full" else len(example.tokens)
            noised.append(objectives.noise(example, recipe, grid, end, self.source, rng))
        if second := np.flatnonzero(indices >= len(examples)).tolist():
            shaped = self._on_policy([noised[i] for i in second], [rngs[i] for i in second])
            for i, example in zip(second, shaped, strict=True):
                noised[i] = example
        return noised

    def _on_policy(self, noised: list[Noised], rngs: list[np.random.Generator]) -> list[Noised]:
        with self._autocast():
            if self.recipe.rehearse is not None:
                return objectives.rehearse(self.model, noised, self.recipe.rehearse)
            seeds = [int(rng.integers(2**63)) for rng in rngs] if self.recipe.rollout == "sample" else None
            return objectives.roll_out(self.model, noised, seeds)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed)

    def _read_examples(self, path: str) -> list[Example]:
        examples = [encode_example(row, self.source) for row in read_rows(Path(path))]
        limit = min(self.recipe.max_length, self.source.config.context)
        kept = [example for example in examples if len(example.tokens) <= limit]
        require(kept, f"every example in {path} is longer than {limit} tokens; raise max_length")
        if len(kept) < len(examples):
            log.warning(
                "%s: left out %d examples longer than %d tokens", path, len(examples) - len(kept), limit
            )
        return kept

    def _save_state(self) -> None:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        state = {"step": self.step, "model": self.model.state_dict(), "optimizers": optimizers}
        output.save_state(self.recipe, self.data_digest, state)
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        paths = ("model", "data", "output", "validation_data")  # they would leak the trainer's folders
        settings = {key: value for key, value in asdict(self.recipe).items() if key not in paths}
        run = {"source": self.source.name, "examples": len(self.examples)} | settings | {"steps": self.step}
        record = {"decoder": self.decoder, "training": [*self.source.record.get("training", []), run]}
        output.save_checkpoint(self.model, self.source, Path(self.recipe.output), self.stored_dtype, record)


def _optimizers(model: Transformer, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon, if chosen, takes the layers' matrices, at a rate matched to AdamW's. Norms never decay."""
    muon = [p for p in model.layers.parameters() if p.ndim == 2] if recipe.optimizer == "muon" else []
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in muon)]
    groups = [
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in rest if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, fused=True)]
    if muon:
        optimizers.append(
            torch.optim.Muon(muon, weight_decay=recipe.weight_decay, adjust_lr_fn="match_rms_adamw")
        )
    return optimizers


def _rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """Linear warm-up, then level, then a cosine over the last `decay` share of the run."""
    warmup = recipe.warmup * steps if recipe.warmup < 1 else recipe.warmup
    if step < warmup:
        return min((step + 1) / warmup, 1)
    decay_start = max(steps * (1 - recipe.decay), warmup)
    if step <= decay_start:
        return 1
    return (1 + math.cos(math.pi * (step - decay_start) / (steps - decay_start))) / 2

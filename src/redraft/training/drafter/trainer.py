"""Trains a drafter for an autoregressive model, on that model's own answers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from rich.progress import Progress as ProgressBar
from torch import Tensor

from redraft.checkpoint.checkpoint import describe_checkpoint
from redraft.checkpoint.drafter import choose_drafter, save_drafter
from redraft.checkpoint.identity import model_identity
from redraft.checkpoint.weights import StoredWeights
from redraft.decoding.speculative import Speculative
from redraft.errors import require
from redraft.llm import LLM
from redraft.training.drafter.batch import Batch, windows_of
from redraft.training.drafter.corpus import Corpus
from redraft.training.drafter.distilling import read_prompts, write_corpus
from redraft.training.drafter.initial import commonest_tokens, new_drafter, target_parts
from redraft.training.drafter.loss import drafter_loss
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.drafter.validation import tokens_per_forward
from redraft.training.loop import TrainingLoop
from redraft.training.parallel_context import ParallelContext
from redraft.training.source import require_unquantized
from redraft.utils.identity import digest

MICRO_BATCH = {"cpu": 16, "mps": 16, "cuda": 64}
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 256
VALIDATED = 32  # of the held-out prompts, at each save and at the end


class DrafterTrainer(TrainingLoop[DrafterRecipe]):
    OWN_FOLDERS = ("corpus",)

    def __init__(
        self, recipe: DrafterRecipe, parallel: ParallelContext | None, new_bar: Callable[[], ProgressBar]
    ) -> None:
        super().__init__(recipe, parallel)
        self.target = target = describe_checkpoint(recipe.model, revision=recipe.revision)
        require(
            target.config.autoregressive,
            f"{target.name} is a diffusion model, which needs no drafter; choose another objective",
        )
        require_unquantized(target)
        layers, prompts = recipe.target_layers(target.config.layers), read_prompts(recipe, target)
        require(len(prompts) + recipe.prompts_to_write > 1, "one prompt is too few; give more data, or none")
        earlier = choose_drafter(recipe.start_from, target.with_weights())
        require(
            earlier or not recipe.start_from,
            f"the packaged drafter is not for {target.name}; leave start_from unset",
        )
        layers = tuple(earlier.config["layers"]) if earlier else layers

        contents = model_identity(target) | {"data": digest(prompts)}
        self.open_output(**contents, start_from=earlier and earlier.digest)
        made_with = {
            key: getattr(recipe, key) for key in ("prompts_to_write", "answer_tokens", "quantize", "seed")
        }
        shards = write_corpus(
            recipe, prompts, layers, contents | made_with | {"layers": layers}, self.parallel, new_bar()
        )
        self.corpus = Corpus(shards, layers)

        self.held_out, trained_on = split_corpus(self.corpus, recipe.seed)
        self.windows = windows_of(self.corpus, trained_on)
        require(self.windows, f"{target.name} ended every answer at once, so there is nothing to learn from")
        self._shuffled = lru_cache(2)(self._shuffle)

        weights, device = StoredWeights(target.folder), self.parallel.device
        self.parts = target_parts(target, weights, device, torch.bfloat16 if self.mixed else torch.float32)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(recipe.seed)
            vocabulary = commonest_tokens(self.corpus.replies(), target.config.vocab_size, recipe.vocabulary)
            drafter = (
                earlier.load(target)
                if earlier
                else new_drafter(target, weights, layers, recipe.slots, vocabulary)
            )
        self.drafter = drafter.to(device).requires_grad_()
        self.earlier_runs = earlier.config.get("training", []) if earlier else []
        self.autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=self.mixed)
        steps = recipe.steps or max(math.ceil(recipe.epochs * len(self.windows) / recipe.batch_size), 1)
        self.start(dict(self.drafter.named_parameters()), steps)

    def accumulate_gradients(self) -> tuple[Tensor, int]:
        recipe, parallel = self.recipe, self.parallel
        places = (
            divmod(self.step * recipe.batch_size + at, len(self.windows)) for at in range(recipe.batch_size)
        )
        windows = [self.windows[self._shuffled(epoch)[index]] for epoch, index in places]
        drafts, own = sum(len(window.roots) for window in windows), windows[parallel.rank :: parallel.size]
        rng, size = (
            np.random.default_rng([recipe.seed, self.step, parallel.rank]),
            recipe.micro_batch_size or MICRO_BATCH[parallel.device.type],
        )

        total = torch.zeros((), device=parallel.device)
        for start in range(0, len(own), size):
            batch = Batch(self.drafter, self.parts, self.corpus, own[start : start + size])
            with self.autocast():
                part = drafter_loss(batch, recipe.on_policy, recipe.focus, rng) / drafts
            part.backward()
            total += part.detach()
        # A drafter is small, so each process holds all of it.
        for parameter in self.drafter.parameters():
            parameter.grad = parallel.total(
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        return total, drafts

    def _shuffle(self, epoch: int) -> NDArray[np.int64]:
        """A pure function of the seed, so a resumed run needs no saved position."""
        return np.random.default_rng([self.recipe.seed, len(self.earlier_runs), epoch]).permutation(
            len(self.windows)
        )

    def collect_weights(self) -> dict[str, Tensor]:
        return {key: self.parallel.collect(tensor) for key, tensor in self.drafter.state_dict().items()}

    def write_checkpoint(self, weights: Mapping[str, Tensor]) -> None:
        paths = ("model", "data", "output", "corpus", "start_from")  # they would leak the trainer's folders
        run = {key: value for key, value in asdict(self.recipe).items() if key not in paths}
        run |= {
            "steps": self.step,
            "answers": len(self.corpus),
            "tokens": sum(map(len, self.corpus.replies())),
        }
        save_drafter(self.output, self.drafter, weights, self.target, {"training": [*self.earlier_runs, run]})

    def validate(self) -> dict[str, float]:
        held_out, decoder = self.held_out[:VALIDATED], Speculative()
        with self.autocast():
            [speed] = tokens_per_forward(
                self.drafter, self.parts, self.corpus, held_out, [decoder.rows], decoder.passes
            )
        return {"tokens_per_forward": speed}

    def closing_report(self) -> list[str]:
        """Decodes with the files just written, so that what is measured is what is served."""
        lines: list[str] = []
        with self.parallel.leader_only() as leads:
            if leads:
                recipe, corpus = self.recipe, self.corpus
                llm = LLM(
                    recipe.model,
                    revision=recipe.revision,
                    drafter=self.output,
                    device=self.parallel.device,
                    quantize=recipe.quantize,
                )
                prompts = [
                    corpus.tokens[index][: corpus.prompt_lengths[index]].tolist()
                    for index in self.held_out[:VALIDATED]
                ]
                limit = min(recipe.answer_tokens, 128, llm.config.context - max(map(len, prompts)))
                drafted, copied = (
                    _decoded_per_forward(llm, prompts, limit, Speculative(adaptive=False, passes=passes))
                    for passes in (Speculative.passes, 0)
                )
                lines = [
                    f"Wrote {self.output}. On {len(prompts)} held-out prompts it gives "
                    f"{drafted:.2f} tokens per forward, and copying alone {copied:.2f}.",
                    f"Use it with --drafter {self.output}. Only further training needs "
                    f"{recipe.corpus or Path(self.output, 'corpus')}.",
                ]
        return lines


def split_corpus(corpus: Corpus, seed: int) -> tuple[list[int], list[int]]:
    """The answers held out, and the rest."""
    order = np.random.default_rng(seed).permutation(len(corpus)).tolist()
    held = min(math.ceil(HELD_OUT_SHARE * len(order)), MOST_HELD_OUT)
    return order[:held], order[held:]


def _decoded_per_forward(llm: LLM, prompts: list[list[int]], max_tokens: int, decoder: Speculative) -> float:
    results = llm.generate(prompts, max_tokens=max_tokens, decoder=decoder)
    return sum(len(result.token_ids) for result in results) / sum(result.forwards for result in results)

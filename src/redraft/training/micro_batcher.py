"""One step's examples: this process's share of them, noised, in micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.training.batch import Noised
from redraft.training.data import Example
from redraft.training.objectives import Noiser
from redraft.training.parallel_context import ParallelContext
from redraft.training.recipe import Recipe
from redraft.training.rollout import rehearse, roll_out, self_condition
from redraft.training.trainable_model import TrainableModel


@dataclass
class MicroBatcher:
    """Sharded weights are gathered by all processes together, so each runs as many forwards as the others.

    One with nothing to run takes a stand-in that counts for nothing.
    """

    recipe: Recipe
    source: Checkpoint
    trainable: TrainableModel
    parallel: ParallelContext
    micro_batch_size: int

    def micro_batches(
        self, examples: Sequence[Example], indices: NDArray[np.int64], step: int, block_sizes: tuple[int, ...]
    ) -> Iterator[list[Noised]]:
        """See `BatchOrder` for the indices. No example's noise depends on how the batch is shared out."""
        chosen = {index: examples[index % len(examples)] for index in indices.tolist()}
        longest_reply = max(len(example.tokens) - example.prompt_length for example in chosen.values())
        count = math.ceil(len(indices) / self.parallel.size / self.micro_batch_size)
        predicts_first = self.recipe.copies > 1 or self.recipe.objective == "denoise"
        for own in np.array_split(indices[self.parallel.rank :: self.parallel.size], count):
            ready: list[Noised] = []
            unfinished: list[tuple[Noiser, Noised]] = []  # to be filled in, or self-conditioned
            for index in own.tolist() or indices[:1].tolist():
                noiser = Noiser(
                    self.recipe, self.source, np.random.default_rng([self.recipe.seed, step, index])
                )
                noised = noiser.noise(chosen[index], block_sizes, longest_reply)
                if index >= len(examples) or noiser.draw_self_conditioning():
                    unfinished.append((noiser, noised[0]))
                else:
                    ready += noised
            if unfinished:
                ready += self._finish(unfinished)
            elif predicts_first and self.parallel.size > 1:
                self._finish([(noiser, noised[0])])
            yield ready if len(own) else [ready[0].supervising(0 * ready[0].weights)]

    def _finish(self, pairs: list[tuple[Noiser, Noised]]) -> list[Noised]:
        recipe, noisers, noised = self.recipe, [noiser for noiser, _ in pairs], [each for _, each in pairs]
        if recipe.objective == "denoise":
            return self.trainable(partial(self_condition, examples=noised))
        if recipe.objective == "uniform":
            return [noiser.scramble(example) for noiser, example in pairs]
        if recipe.rehearse is not None:
            return self.trainable(partial(rehearse, examples=noised, threshold=recipe.rehearse))
        seeds = [int(each.rng.integers(2**63)) for each in noisers] if recipe.rollout == "sample" else None
        return self.trainable(partial(roll_out, examples=noised, seeds=seeds))

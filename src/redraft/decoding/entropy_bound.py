from collections.abc import Generator
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.decoder import Decoder, Prediction, Read, Steps
from redraft.decoding.pinned_run import PinnedRun
from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True)
class EntropyBound(Decoder):
    """DiffusionGemma's sampler. A block starts as random tokens, and each step predicts all of it.

    The positions of least entropy keep their samples, and the others get fresh noise. Once the prediction
    is sure and has stopped changing, its likeliest tokens are the block's text.
    """

    name = "entropy_bound"
    revises = True
    needs_entropy = True
    follows_constraint = True
    uniform_noise = True
    steps: int = 48
    t_max: float = 0.8
    t_min: float = 0.4
    entropy_bound: float = 0.1
    stability_threshold: int = 1
    confidence_threshold: float = 0.005

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "steps", 1, 4096)
        check_range(self, "t_max t_min", 0.001, 100)
        check_range(self, "entropy_bound stability_threshold confidence_threshold", 0)

    def overhang(self, block_size: int) -> int:
        return block_size - 1

    def decode(self, canvas: Canvas) -> Steps:
        canvas.append_forced_opening()
        while canvas.final < canvas.limit:
            block = canvas.window_from(canvas.final)
            yield from self.denoise(canvas, block)
            canvas.final = block.stop
            if canvas.holds_stop(block):
                return

    def denoise(self, canvas: Canvas, block: range) -> Generator[Read, Prediction, None]:
        positions, pinned = np.array(block), PinnedRun(canvas, block)
        canvas.show(positions, self.initial(canvas, len(block)), 1)
        argmax, stable_steps = positions[:0], 0
        for step in count():
            prediction = yield Read(
                block,
                positions,
                temperature=self.temperature(step, canvas),
                self_conditioned=step > 0,
                allowed=pinned.allowed(),
            )
            prediction = pinned.imposed_on(prediction)

            accepted = self.accept(prediction.entropy)
            tokens = np.where(accepted, self.sampled(canvas, prediction), self.noise(canvas, len(block)))
            confidence = np.where(
                tokens == prediction.tokens, prediction.confidence, prediction.top_confidence
            )
            canvas.commit(positions, tokens, confidence)
            canvas.withdraw(positions[~accepted])
            canvas.show(positions, tokens, 1)
            canvas.remasks[positions] += 1  # so that the next step draws its samples afresh

            stable_steps = stable_steps + 1 if np.array_equal(prediction.top_tokens, argmax) else 0
            argmax = prediction.top_tokens
            sure = prediction.entropy.mean() < self.confidence_threshold
            if (sure and stable_steps >= self.stability_threshold) or step + 1 >= self.steps:
                canvas.commit(positions, argmax, prediction.top_confidence)
                if pinned.extend():
                    return

    def temperature(self, step: int, canvas: Canvas) -> float:
        """A request may heat the schedule. Cooling it would let noise pass the entropy bound."""
        left = max(self.steps - step, 1) / self.steps
        return (self.t_min + (self.t_max - self.t_min) * left) * min(max(canvas.temperature, 1), 100)

    def accept(self, entropy: Floats) -> NDArray[np.bool_]:
        """By rising entropy, each position for which the entropies before it stay within the bound."""
        order = entropy.argsort(kind="stable")
        before = np.cumulative_sum(entropy[order], include_initial=True)[:-1]
        return (before <= self.entropy_bound)[order.argsort()]

    def initial(self, canvas: Canvas, size: int) -> Ints:
        return self.noise(canvas, size)

    def noise(self, canvas: Canvas, size: int) -> Ints:
        return canvas.rng.integers(canvas.model.vocab_size, size=size)

    def sampled(self, canvas: Canvas, prediction: Prediction) -> Ints:
        """A request's temperature between 0 and 1 keeps that share of the samples. The rest are greedy."""
        if not 0 < canvas.temperature < 1:
            return prediction.tokens
        kept = canvas.rng.random(len(prediction.tokens)) < canvas.temperature
        return np.where(kept, prediction.tokens, prediction.top_tokens)

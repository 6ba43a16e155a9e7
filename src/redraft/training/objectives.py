"""What each objective masks and supervises. Nothing here needs the model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.decoding.grid import BlockGrid
from redraft.training.batch import Noised
from redraft.training.data import Example
from redraft.training.recipe import Recipe

Mask = NDArray[np.bool_]


@dataclass
class Noiser:
    """One example's noise at one step, from a random stream of its own."""

    recipe: Recipe
    source: Checkpoint
    rng: np.random.Generator

    def noise(self, example: Example, block_sizes: tuple[int, ...], longest_reply: int) -> list[Noised]:
        return OBJECTIVES[self.recipe.objective](self, *self._padded(example, block_sizes, longest_reply))

    def masked(self, blank: Noised, reply: Mask) -> list[Noised]:
        """LLaDA2's fine-tuning: the mean loss over the masks."""
        masks = self._draw_masks(blank, self._draw_rate())
        return [self._with(blank, masks, shares(masks & reply))]

    def mdlm(self, blank: Noised, reply: Mask) -> list[Noised]:
        """The likelihood bound: the masks' losses over the rate and the reply's length."""
        rate = self._draw_rate()
        masks = self._draw_masks(blank, rate)
        return [self._with(blank, masks, masks * shares(reply) / rate)]

    def oput(self, blank: Noised, reply: Mask) -> list[Noised]:
        """The mean loss over the whole reply. Half of the examples then have their masks filled in."""
        return [self._with(blank, self._draw_masks(blank, self._draw_rate()), shares(reply))]

    def dparallel(self, blank: Noised, reply: Mask) -> list[Noised]:
        """One block, under a mask and under its complement. Those before it are clean, those after masked."""
        positions = np.arange(len(reply))
        end = int(self.rng.choice(np.unique(blank.grid.end(positions[reply]))))
        blank = blank._replace(start=max(blank.grid.start(end - 1), blank.start))
        if self.source.config.attention == "block_causal":  # which never sees the later ones
            blank, positions = blank._replace(clean=blank.clean[:end]), positions[:end]
        block = (blank.start <= positions) & (positions < end)
        if blank.causal_weights.any():
            in_block = block & (blank.causal_weights[:end] > 0)
            blank = blank._replace(causal_weights=self.recipe.ar_loss_weight * shares(in_block))
        half = self.rng.random(len(positions)) < self._draw_rate()
        return [
            self._with(blank, masks | (positions >= end), shares(masks & reply[: len(masks)]))
            for masks in (block & half, block & ~half)
        ]

    def denoise(self, blank: Noised, reply: Mask) -> list[Noised]:
        """DiffusionGemma's: random tokens in each canvas, at its own rate, and the mean loss over all."""
        positions = np.arange(len(reply))
        ends, canvas = np.unique(blank.grid.end(positions), return_inverse=True)
        low, high = self.recipe.mask_ratio
        noised = self._draw_masks(blank, self.rng.uniform(low, high, len(ends))[canvas])
        noised |= ~reply & (positions >= blank.start)  # what follows a piece of a longer text is unknown
        noisy = np.where(
            noised, self.rng.integers(self.source.config.vocab_size, size=len(reply)), blank.clean
        )
        return [blank._replace(noisy=noisy, masked=noised, weights=shares(reply))]

    def draw_self_conditioning(self) -> bool:
        return self.recipe.objective == "denoise" and self.rng.random() < self.recipe.self_conditioning

    def scramble(self, example: Noised) -> Noised:
        """Uniform noise: random tokens in place of the masks."""
        config, length = self.source.config, len(example.noisy)
        tokens = self.rng.integers(config.vocab_size - 1, size=length)
        tokens += tokens >= (config.mask_id or 0)
        return example._replace(noisy=np.where(example.masked, tokens, example.noisy))

    def _padded(
        self, example: Example, block_sizes: tuple[int, ...], longest_reply: int
    ) -> tuple[Noised, Mask]:
        """The example with end tokens to the end of its last supervised block, and what may be supervised."""
        recipe, config, start = self.recipe, self.source.config, example.prompt_length
        grid = config.block_grid(start, self._choose(block_sizes or (config.block_size,)))
        windows = BlockGrid(grid.size * self._choose(recipe.windows), grid.end(start) - grid.size)
        end = len(example.tokens)
        # A bidirectional model sees its canvas's length, so it must learn to fill one with end tokens.
        canvas_end = start + max(longest_reply, recipe.canvas) if config.attention == "full" else end
        supervised_end = max(windows.end(canvas_end - 1), end + recipe.eos_tokens)
        clean = np.full(grid.end(supervised_end - 1), self.source.stop_ids[-1])
        clean[:end] = example.tokens
        positions = np.arange(len(clean))
        if not example.finished:  # a piece of a longer text, which must not teach the model to stop there
            supervised_end = end
        if config.attention == "full":
            windows = BlockGrid(len(clean) - start, start)
        blank = Noised(clean, clean, positions < 0, np.zeros(len(clean)), start, grid, windows)
        if config.causal_context:
            said = (start <= positions) & (positions < end)
            blank = blank._replace(causal_weights=recipe.ar_loss_weight * shares(said))
        return blank, (start <= positions) & (positions < supervised_end)

    def _choose(self, options: tuple[int, ...]) -> int:
        return options[self.rng.integers(len(options))]

    def _draw_rate(self) -> float:
        low, high = self.recipe.mask_ratio
        return self.rng.uniform(low, high)

    def _draw_masks(self, blank: Noised, rate: float | NDArray[np.float64]) -> Mask:
        """At one rate, or in some windows as a suffix, where no later token gives a result away."""
        recipe, rng, size = self.recipe, self.rng, blank.windows.size
        positions = np.arange(len(blank.clean))
        masks = rng.random(len(positions)) < rate
        if size == 1 and recipe.objective == "masked":
            masks[:] = True
        elif recipe.suffix_share:
            ends, window = np.unique(blank.windows.end(positions), return_inverse=True)
            suffix = positions >= (ends - rng.integers(1, size + 1, len(ends)))[window]
            # Threshold decoding leaves such blocks: a finished start, and a few tokens committed far ahead.
            suffix &= rng.random(len(positions)) >= (recipe.suffix_gaps * rng.random(len(ends)) ** 2)[window]
            masks = np.where((rng.random(len(ends)) < recipe.suffix_share)[window], suffix, masks)
        return masks & (positions >= blank.start)

    def _with(self, blank: Noised, masks: Mask, weights: NDArray[np.float64]) -> Noised:
        # A seed is learnt like any other token, but is written before its window's first step.
        if self.source.config.seeded:
            masks = masks & ((np.arange(len(masks)) - blank.windows.origin) % blank.windows.size > 0)
        noisy = np.where(masks, self.source.config.mask_id or 0, blank.clean)
        return blank._replace(noisy=noisy, masked=masks, weights=weights)


OBJECTIVES: dict[str, Callable[[Noiser, Noised, Mask], list[Noised]]] = {
    "masked": Noiser.masked,
    "mdlm": Noiser.mdlm,
    "oput": Noiser.oput,
    "uniform": Noiser.oput,
    "dparallel": Noiser.dparallel,
    "denoise": Noiser.denoise,
}


def shares(supervised: Mask) -> NDArray[np.float64]:
    return supervised / max(supervised.sum(), 1)

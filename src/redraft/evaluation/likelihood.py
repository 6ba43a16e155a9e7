"""The log-likelihood of a target text after a prompt: exact for a causal model, else a lower bound.

The bound is equation 6 of LLaDA (arXiv 2502.09992). Mask k of the target's n tokens, with k uniform in
1..n, sum the log-probabilities of the masked ones, and scale by n / k. Its expectation is the log-likelihood
averaged over all orders of unmasking. A block-causal model is autoregressive over blocks, so its bound is
the sum of each block's, given the true text before that block. A seed is predicted exactly.

Where noise is random tokens, those stand in for the masks. By Jensen's inequality that bounds the likelihood
of writing a block in any order, with fresh noise wherever it is unwritten.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.evaluation.denoising import logits_at, noise
from redraft.kernels.sampling import ban_mask
from redraft.llm import LLM


@dataclass(frozen=True)
class Likelihood:
    llm: LLM
    samples: int  # masks drawn for each block
    seed: int = 0

    @property
    def is_causal(self) -> bool:
        config = self.llm.config
        if config.causal_context:
            return config.seeded  # which shows that its causal rows were trained to predict the next token
        return config.attention == "block_causal" and config.block_size == 1 and config.shift

    def longest_text(self, context: int) -> int:
        """How many tokens of prompt and target fit into `context` positions."""
        if self.is_causal:
            return context + 1  # the last token is predicted, and never fed
        config = self.llm.config
        return context if config.attention == "full" else context - config.block_size + 1

    def score(self, prompt: Sequence[int], target: Sequence[int], check_greedy: bool) -> tuple[float, bool]:
        """The log-likelihood, and whether greedy decoding gives the target (False if that is not checked)."""
        if not target:
            return 0.0, check_greedy
        text, start = np.array([*prompt, *target]), len(prompt)
        if self.is_causal:
            logprobs = logits_at(self.llm, text[:-1], np.arange(start, len(text))).log_softmax(dim=-1)
            greedy = logprobs.argmax(dim=-1).tolist() == list(target)
            return _total(logprobs, text[start:]), check_greedy and greedy
        bound = sum(self._bound(*block) for block in self._blocks(text, start))
        return bound, check_greedy and all(self._is_greedy(*block) for block in self._blocks(text, start))

    def _blocks(self, text: Ints, start: int) -> Iterator[tuple[Ints, Ints]]:
        """The text to the end of each block, and the target's positions in that block."""
        config, positions = self.llm.config, np.arange(start, len(text))
        if config.attention == "full":
            yield text, positions
            return
        grid = config.block_grid(start)
        ends = grid.end(positions)
        # As in decoding, the rest of the last block is noise.
        padded = np.append(text, noise(config, ends[-1] - len(text), np.random.default_rng(self.seed)))
        for end in np.unique(ends):
            own = positions[ends == end]
            seeds = int(config.seeded and own[0] == grid.start(own[0]))
            yield from ((padded[:end], part) for part in np.split(own, [seeds]) if len(part))

    def _bound(self, text: Ints, positions: Ints) -> float:
        """The counts of masks are spread evenly from a random offset, which lowers the variance."""
        rng, size = np.random.default_rng(self.seed), len(positions)
        counts = ((np.arange(self.samples) + rng.random()) * size / self.samples).astype(int) + 1
        draws = [tuple(np.sort(rng.permutation(positions)[:count])) for count in counts]
        # A short target has few different masks, and each needs only one forward. Random noise is new.
        weighted = [(draw, 1) for draw in draws] if self.llm.config.uniform_noise else Counter(draws).items()
        total = 0.0
        for draw, times in weighted:
            masks = np.array(draw)
            total += times * size / len(masks) * _total(self._predict(text, masks, rng), text[masks])
        return total / self.samples

    def _is_greedy(self, text: Ints, masks: Ints) -> bool:
        """Unmasks the most confident position at each step, for as long as it gets the text's token."""
        rng = np.random.default_rng(self.seed)
        while len(masks):
            logprobs = self._predict(text, masks, rng)
            ban_mask(logprobs, self.llm.config.mask_id)
            confidence, tokens = logprobs.softmax(dim=-1).max(dim=-1)
            best = int(confidence.argmax())
            if tokens[best] != text[masks[best]]:
                return False
            masks = np.delete(masks, best)
        return True

    def _predict(self, text: Ints, masks: Ints, rng: np.random.Generator) -> Tensor:
        """[masks, vocab]: log-probabilities. The text ends with their block."""
        config, noisy = self.llm.config, text.copy()
        noisy[masks] = noise(config, len(masks), rng)
        return logits_at(self.llm, noisy, masks, len(text) - config.block_size).log_softmax(dim=-1)


def _total(logprobs: Tensor, tokens: Ints) -> float:
    return logprobs[torch.arange(len(tokens)), torch.from_numpy(tokens)].double().sum().item()

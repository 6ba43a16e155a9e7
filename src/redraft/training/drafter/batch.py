"""Runs the drafter from many roots of the corpus at once, against the keys and values stored there."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.decoding.copying import copy_from_context
from redraft.decoding.proposal import Guess, Proposal
from redraft.decoding.tree import MOST_NODES
from redraft.models.drafter import Drafter, DrafterInputs, DrafterOutputs, proposals
from redraft.training.drafter.corpus import Answer, Corpus

WINDOW_ROOTS = 32


class Window(NamedTuple):
    """Neighbouring roots of one answer. They share their context, and most of what they predict."""

    answer: int
    roots: range


def windows_of(corpus: Corpus, answers: Sequence[int]) -> list[Window]:
    """Every token of an answer but its last is a root."""
    windows = []
    for index in answers:
        roots = range(corpus.prompt_lengths[index], len(corpus.tokens[index]) - 1)
        windows += [Window(index, roots[at : at + WINDOW_ROOTS]) for at in range(0, len(roots), WINDOW_ROOTS)]
    return windows


class TargetParts(NamedTuple):
    """What the drafter borrows from its target, frozen."""

    embedding: Tensor
    head: Tensor

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].float()


class Batch:
    """The drafts of all windows lie in a row."""

    def __init__(
        self, drafter: Drafter, target: TargetParts, corpus: Corpus, windows: Sequence[Window]
    ) -> None:
        self.drafter, self.target, self.device = drafter, target, target.head.device
        self.windows = [(corpus[window.answer], window.roots) for window in windows]
        self.copies = [
            copy_from_context(answer.tokens[: root + 1], MOST_NODES)
            for answer, roots in self.windows
            for root in roots
        ]
        texts = np.concatenate(
            [answer.tokens[: roots.stop + drafter.slots] for answer, roots in self.windows]
        )
        chosen = torch.zeros(len(target.head), dtype=torch.bool, device=self.device)
        chosen[drafter.vocabulary] = chosen[self._tensor(texts)] = True
        # Kernels are built for each new shape, so a few more tokens make a faster run.
        chosen[(~chosen).nonzero()[: -int(chosen.sum()) % 256]] = True
        self.vocabulary = chosen.nonzero()[:, 0]
        self.head = target.head[self.vocabulary]

    def run(self, guesses: Sequence[Guess], count: int | None = None) -> tuple[DrafterInputs, DrafterOutputs]:
        """One pass over the first `count` windows, or all."""
        windows, slots = self.windows[:count], self.drafter.slots
        states = torch.cat([self._states(answer, roots.start - 1, len(roots)) for answer, roots in windows])
        positions = [root for _, roots in windows for root in roots]
        tokens = [answer.tokens[root] for answer, roots in windows for root in roots]
        inputs = DrafterInputs.of(states, positions, tokens, guesses, slots)
        specs = [self.drafter.target_config.layer_specs[index] for index in self.drafter.target_layers]
        masks = {
            reach: [self._visible(roots, reach) for _, roots in windows]
            for reach in {spec.window for spec in specs}
        }
        kv = [
            partial(
                _attend,
                [answer.kv[layer, :, : roots[-1]].to(self.device) for answer, roots in windows],
                masks,
            )
            for layer in range(len(self.drafter.layers))
        ]
        return inputs, self.drafter(inputs, self.target.embed, kv)

    @torch.no_grad()
    def propose(
        self, inputs: DrafterInputs, outputs: DrafterOutputs, drafts: int | None = None
    ) -> list[Proposal]:
        logits = F.linear(outputs.hidden[:drafts].to(self.head.dtype), self.head)
        guessed, vocabularies = (
            self.index(inputs.tokens[:drafts, 1:]),
            self.vocabulary.expand(len(logits), -1),
        )
        return proposals(logits, outputs.keep[:drafts], guessed, vocabularies)

    def index(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.vocabulary, tokens.contiguous())

    def labels(self) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states that predict the windows' tokens; and for each draft and slot, its row among
        those (-1 past the answer's end) and its token."""
        states, rows, tokens, offset = [], [], [], 0
        for answer, roots in self.windows:
            states.append(self._states(answer, roots.start, len(roots) + self.drafter.slots - 1))
            own = np.arange(len(roots))[:, None] + np.arange(self.drafter.slots)
            rows.append(np.where(own < len(states[-1]), offset + own, -1))
            tokens.append(answer.tokens.take(roots.start + 1 + own, mode="clip"))
            offset += len(states[-1])
        return torch.cat(states), self._tensor(np.concatenate(rows)), self._tensor(np.concatenate(tokens))

    def _states(self, answer: Answer, position: int, count: int) -> Tensor:
        return answer.states[position + 1 - answer.prompt_length :][:count].to(self.device)

    def _visible(self, roots: range, reach: int | None) -> Tensor:
        """[drafts * slots, context + drafts * slots]. `reach` is a layer's sliding window."""
        own = np.repeat(roots, self.drafter.slots)[:, None]
        behind = own - np.arange(roots[-1])
        return self._tensor(np.hstack([(behind > 0) & (behind < (reach or np.inf)), own == own.T]))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _attend(
    contexts: Sequence[Tensor],
    masks_by_reach: dict[int | None, list[Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: int | None,
) -> Tensor:
    masks = masks_by_reach[reach]
    sizes = [len(mask) for mask in masks]
    by_window = (x.to(v.dtype).split(sizes) for x in (q, k, v))
    mixed = []
    for context, mask, queries, *own in zip(contexts, masks, *by_window, strict=True):
        keys, values = (
            torch.cat([earlier.to(v.dtype), new]) for earlier, new in zip(context, own, strict=True)
        )
        queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        mixed.append(
            F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)[0].transpose(0, 1)
        )
    return torch.cat(mixed)

"""Runs the drafter's passes beside its target, in the target's KV pool."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from redraft.decoding.canvas import Ints
from redraft.decoding.proposal import Proposal
from redraft.decoding.spans import Span
from redraft.engine.request import Request
from redraft.kernels import PAGE
from redraft.kernels.sampling import Sampling, gumbel_table
from redraft.models.drafter import TEACHER_TEMPERATURE, Drafter, DrafterInputs, proposals
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import sampling_of


class DraftRunner:
    def __init__(self, drafter: Drafter, common_head: nn.Module, head: Tensor, target: ModelRunner) -> None:
        """`common_head` is the target's for the drafter's vocabulary, and `head` all of its weights."""
        self.drafter, self.common_head, self.head, self.target = drafter, common_head, head, target
        self.ops = target.ops_type()
        self.is_common = np.isin(np.arange(len(head)), drafter.vocabulary.cpu().numpy())
        target.keep_states()

    def has_room(self, request: Request) -> bool:
        """The slots' own keys and values lie where the target will next write the root's and the draft's."""
        return request.canvas.final - 1 + self.drafter.slots <= len(request.pages) * PAGE

    def propose(self, requests: Sequence[Request]) -> list[Proposal]:
        try:
            return self._propose(requests)
        except torch.OutOfMemoryError:  # the target can do without
            return [[] for _ in requests]

    @torch.inference_mode()
    def _propose(self, requests: Sequence[Request]) -> list[Proposal]:
        drafter, states, slots = self.drafter, self.target.states, self.drafter.slots
        assert states is not None
        roots = [request.canvas.final - 1 for request in requests]
        inputs = DrafterInputs.of(
            torch.stack([states[request][request.canvas.last_row] for request in requests]),
            roots,
            [request.canvas.tokens[root] for request, root in zip(requests, roots, strict=True)],
            [request.guess for request in requests if request.guess],
            slots,
        )
        spans = [
            Span(root, root + slots, np.full(slots, root + slots), root + np.arange(slots)) for root in roots
        ]
        kv = self.target.pool.for_step(spans, [request.pages for request in requests])
        hidden, keep = drafter(
            inputs, self.target.model.embedding, [kv[n] for n in drafter.target_layers], self.ops
        )

        shown = inputs.tokens[:, 1:].cpu().numpy()
        vocabularies, logits = self._logits(requests, hidden, shown)
        for row, request in enumerate(requests):
            if request.options.temperature:
                logits[row] = self._with_noise(logits[row], request, vocabularies[row])
        matches = vocabularies.cpu().numpy()[:, None] == shown[..., None]
        guessed = torch.from_numpy(matches.argmax(axis=-1)).to(hidden.device)
        return proposals(logits, keep, guessed, vocabularies, self.target.likeliest)

    def _logits(self, requests: Sequence[Request], hidden: Tensor, shown: Ints) -> tuple[Tensor, Tensor]:
        """Each request's vocabulary, and its logits over that: the common tokens, then its own rarer ones."""
        # A constraint may force a token that is new to the text.
        texts = (
            np.append(each.canvas.tokens[: each.canvas.final], own)
            for each, own in zip(requests, shown, strict=True)
        )
        rare = [torch.from_numpy(np.unique(text[~self.is_common[text]])).to(hidden.device) for text in texts]
        common, padded = self.drafter.vocabulary, pad_sequence(rare, batch_first=True)
        vocabularies = torch.cat([common.expand(len(requests), -1), padded], dim=1)

        logits = torch.full((*hidden.shape[:3], vocabularies.shape[1]), -torch.inf, device=hidden.device)
        logits[..., : len(common)] = self.common_head(hidden.flatten(0, 2)).unflatten(0, hidden.shape[:3])
        for row, own in enumerate(rare):
            weights = self.head.index_select(0, own).float()
            logits[row, :, :, len(common) : len(common) + len(own)] = hidden[row].float() @ weights.T
        return vocabularies, logits

    def _with_noise(self, logits: Tensor, request: Request, vocabulary: Tensor) -> Tensor:
        """The very noise that the target will sample with, which makes its choices far easier to guess."""
        canvas = request.canvas
        positions = np.arange(canvas.final, canvas.final + len(logits)).clip(max=canvas.length - 1)
        sampling = Sampling(*torch.from_numpy(sampling_of(request, positions)).to(logits.device))
        noise = gumbel_table(len(self.head), logits.device)[
            sampling.noise_offset.long()[:, None] + vocabulary
        ]
        return logits + (noise * sampling.temperature[:, None].clamp(max=100) / TEACHER_TEMPERATURE)[:, None]

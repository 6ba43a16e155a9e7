"""Runs the drafter's passes beside its target, in the target's KV pool."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from redraft.decoding.proposal import Proposal
from redraft.decoding.spans import Span
from redraft.engine.request import Request
from redraft.kernels import PAGE
from redraft.kernels.sampling import Sampling, gumbel_table
from redraft.models.drafter import TEACHER_TEMPERATURE, Drafter, DrafterInputs, proposals
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import sampling_of


class DraftRunner:
    digest = ""

    def __init__(self, drafter: Drafter, common_head: nn.Module, head: Tensor, target: ModelRunner) -> None:
        """`common_head` is the target's for the drafter's vocabulary, and `head` all of its weights."""
        self.drafter, self.common_head, self.head, self.target = drafter, common_head, head, target
        self.ops = target.ops_type()
        self.common = drafter.vocabulary.cpu().numpy()
        self.common_columns = np.full(len(head), -1)
        self.common_columns[self.common] = np.arange(len(self.common))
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

        common_logits = self.common_head(hidden.flatten(0, 2)).unflatten(0, hidden.shape[:3])
        return [
            self._proposal(request, *own)
            for request, *own in zip(requests, common_logits, hidden, keep, inputs.tokens, strict=True)
        ]

    def _proposal(
        self, request: Request, common_logits: Tensor, hidden: Tensor, keep: Tensor, tokens: Tensor
    ) -> Proposal:
        """Over the common tokens, and the rarer ones of this request's own text."""
        shown, device = tokens[1:].cpu().numpy(), hidden.device
        # A constraint may force a token that is new to the text.
        text = np.append(request.canvas.tokens[: request.canvas.final], shown)
        rare = np.unique(text[self.common_columns[text] < 0])
        vocabulary = torch.from_numpy(np.concatenate([self.common, rare])).to(device)
        rare_logits = hidden.float() @ self.head.index_select(0, vocabulary[len(self.common) :]).float().T
        logits = torch.cat([common_logits, rare_logits], dim=-1)
        if request.options.temperature:
            logits = self._with_noise(logits, request, vocabulary)
        columns = np.where(
            self.common_columns[shown] < 0,
            len(self.common) + rare.searchsorted(shown),
            self.common_columns[shown],
        )
        return proposals(logits[None], keep[None], torch.from_numpy(columns).to(device)[None], vocabulary)[0]

    def _with_noise(self, logits: Tensor, request: Request, vocabulary: Tensor) -> Tensor:
        """The very noise that the target will sample with, which makes its choices far easier to guess."""
        canvas = request.canvas
        positions = np.arange(canvas.final, canvas.final + len(logits)).clip(max=canvas.length - 1)
        sampling = Sampling(*torch.from_numpy(sampling_of(request, positions)).to(logits.device))
        noise = gumbel_table(len(self.head), logits.device)[
            sampling.noise_offset.long()[:, None] + vocabulary
        ]
        return logits + (noise * sampling.temperature[:, None].clamp(max=100) / TEACHER_TEMPERATURE)[:, None]

"""The drafter's objective: the target's distribution over its own answers, with OPUT for the second pass."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.decoding.proposal import revised_guess
from redraft.models.drafter import TEACHER_TEMPERATURE, DrafterInputs, DrafterOutputs
from redraft.training.drafter.batch import Batch

HARD_SHARE = 0.25  # of the second passes; the others see hybrid embeddings


def drafter_loss(batch: Batch, on_policy: float, focus: float, rng: np.random.Generator) -> Tensor:
    """Summed over drafts. The first pass sees masks, or the copy; a share of the windows get a second."""
    states, rows, tokens = batch.labels()
    with torch.no_grad():
        teacher = (F.linear(states.to(batch.head.dtype), batch.head).float() / TEACHER_TEMPERATURE).softmax(
            dim=-1
        )
    inputs, outputs = batch.run(batch.copies)
    total = _pass_loss(batch, inputs, outputs, teacher, rows, tokens, focus)

    if count := math.floor(on_policy * len(batch.windows) + rng.random()):
        drafts = sum(len(roots) for _, roots in batch.windows[:count])
        guesses = [
            revised_guess(proposal, copy, hybrid=rng.random() >= HARD_SHARE)
            for proposal, copy in zip(batch.propose(inputs, outputs, drafts), batch.copies, strict=False)
        ]
        total = total + _pass_loss(
            batch, *batch.run(guesses, count), teacher, rows[:drafts], tokens[:drafts], focus
        )
    return total


def _pass_loss(
    batch: Batch,
    inputs: DrafterInputs,
    outputs: DrafterOutputs,
    teacher: Tensor,  # [states, vocabulary]
    rows: Tensor,  # [drafts, slots], as are most tensors here
    tokens: Tensor,
    focus: float,
) -> Tensor:
    guessed = inputs.tokens[:, 1:]
    right = (guessed == tokens) & (inputs.beliefs[:, 1:] > 0)
    after_guess = _before(right.long().cumprod(dim=1), 1).bool()
    hidden = torch.where(after_guess[..., None], outputs.hidden[:, :, 0], outputs.hidden[:, :, 1])
    keep = outputs.keep.masked_fill(~after_guess, -100)

    # A token's probability is keep * [it is the guess] + (1 - keep) * softmax.
    logits = F.linear(hidden.to(batch.head.dtype), batch.head)
    picks = torch.stack([batch.index(guessed), batch.index(tokens)], dim=-1)
    cross_entropy, picked = _SoftCrossEntropy.apply(
        logits.flatten(0, 1), teacher, rows.flatten(), picks.flatten(0, 1)
    )
    unkept = F.logsigmoid(-keep)
    of_guess, of_token = (picked.view(picks.shape) + unkept[..., None]).unbind(dim=-1)
    gain = torch.logaddexp(F.logsigmoid(keep), of_guess) - of_guess
    losses = cross_entropy.view(rows.shape) - unkept - teacher[rows, picks[..., 0]] * gain

    # A slot matters only if the draft is accepted up to it.
    reached = _before((of_token + right * gain).detach().cumsum(dim=1), 0).mul(focus).exp()
    return (losses * reached * (rows >= 0)).sum()


def _before(x: Tensor, first: float) -> Tensor:
    return F.pad(x[:, :-1], (1, 0), value=first)


class _SoftCrossEntropy(torch.autograd.Function):
    """Each row's cross-entropy with teacher[rows], and its log-probabilities at `picks`.

    Written out so that a few rows at a time stay in the cache. Autograd's version takes as long as the model.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, teacher: Tensor, rows: Tensor, picks: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, picked = [], []
        for own in _chunks(logits):
            log_chances = logits[own].log_softmax(dim=-1, dtype=torch.float32)
            picked.append(log_chances.gather(1, picks[own]))
            losses.append(-log_chances.mul_(teacher.index_select(0, rows[own].clamp(min=0))).sum(dim=-1))
        ctx.save_for_backward(logits, teacher, rows, picks)
        return torch.cat(losses), torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor, of_picked: Tensor) -> tuple[Tensor, None, None, None]:
        logits, teacher, rows, picks = ctx.saved_tensors
        gradient, of_softmax = torch.empty_like(logits), of_losses - of_picked.sum(dim=1)
        for own in _chunks(logits):
            part = logits[own].softmax(dim=-1, dtype=torch.float32).mul_(of_softmax[own, None])
            part.addcmul_(teacher.index_select(0, rows[own].clamp(min=0)), of_losses[own, None], value=-1)
            gradient[own] = part.scatter_add_(1, picks[own], of_picked[own])
        return gradient, None, None, None


def _chunks(logits: Tensor) -> list[slice]:
    size = 32 if logits.is_cpu else len(logits)
    return [slice(start, start + size) for start in range(0, len(logits), size)]

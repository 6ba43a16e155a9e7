"""A small diffusion model that proposes an autoregressive model's next few tokens at once.

It reads the text only through its target: the target's keys and values in a few layers, and the hidden state
from which the target chose the last token, the root. Slot j predicts the token j + 1 places after the root.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.decoding.proposal import Candidates, Guess, Proposal, Slot
from redraft.kernels import reference
from redraft.models.config import ModelConfig
from redraft.models.layers import Linear
from redraft.models.ops import PLAIN, LayerKV, Ops
from redraft.models.rope import layer_rotations, rope_frequencies
from redraft.models.transformer import Layer, norm_for

CANDIDATES = 8  # for each slot
# A drafter learns the target's distribution at this temperature: its task is nearer to naming the top token
# than to sampling.
TEACHER_TEMPERATURE = 0.6


class DrafterInputs(NamedTuple):
    """One row for each draft."""

    states: Tensor  # [drafts, hidden]
    root_positions: Tensor  # [drafts]
    tokens: Tensor  # [drafts, 1 + slots]: the root, then the guess. A mask's is the root's too
    beliefs: Tensor  # the same shape; 0 is a mask

    @classmethod
    def of(
        cls,
        states: Tensor,
        root_positions: Sequence[int],
        roots: Sequence[int],
        guesses: Sequence[Guess],
        slots: int,
    ) -> "DrafterInputs":
        tokens = np.repeat(np.array(roots)[:, None], 1 + slots, axis=1)
        beliefs = np.zeros(tokens.shape, np.float32)
        beliefs[:, 0] = 1
        for row, guess in enumerate(guesses):
            shown = slice(1, 1 + min(len(guess.tokens), slots))
            tokens[row, shown], beliefs[row, shown] = guess.tokens[:slots], guess.beliefs[:slots]
        arrays = np.array(root_positions), tokens, beliefs
        return cls(states.float(), *(torch.from_numpy(each).to(states.device) for each in arrays))


class DrafterOutputs(NamedTuple):
    hidden: Tensor  # [drafts, slots, 2, hidden], for the target's head: the two cases of a `Slot`
    keep: Tensor  # [drafts, slots]: the logit of keeping the guessed token outright, in the first case


class Drafter(nn.Module):
    frequencies: Tensor
    vocabulary: Tensor  # the tokens that it may propose, besides those of the context

    def __init__(
        self, target: ModelConfig, target_layers: Sequence[int], slots: int, vocab_size: int
    ) -> None:
        super().__init__()
        self.target_layers, self.slots, width = tuple(target_layers), slots, target.hidden_size
        self.target_config = target
        self.mask = nn.Parameter(torch.empty(width))
        self.belief_embedding = nn.Parameter(torch.empty(width))
        self.slot_embedding = nn.Parameter(torch.empty(slots, width))
        self.from_target = Linear(2 * width, width)
        self.from_guess = Linear(2 * width, width)
        self.layers = nn.ModuleList(
            Layer(target, replace(target.layer_specs[index], moe=None)) for index in target_layers
        )
        self.norm = norm_for(target, width)
        self.readout = Linear(width, width, width)
        self.keep = Linear(width, 1, bias=True)
        self.register_buffer("vocabulary", torch.empty(vocab_size, dtype=torch.int64))
        self.register_buffer("frequencies", rope_frequencies(target), persistent=False)

    def forward(
        self,
        inputs: DrafterInputs,
        embed: Callable[[Tensor], Tensor],
        kv: Sequence[LayerKV],
        ops: Ops = PLAIN,
    ) -> DrafterOutputs:
        """`embed` is the target's. Under `kv`, a draft's slots see each other and the earlier text."""
        drafts = len(inputs.states)
        positions = inputs.root_positions[:, None] + torch.arange(self.slots, device=self.mask.device)
        rotations = layer_rotations(self.target_config, self.frequencies, positions.flatten(), ops)
        x = ops.from_torch(self._embed(inputs, embed).flatten(0, 1))
        for layer, index, own_kv in zip(self.layers, self.target_layers, kv, strict=True):
            x = layer(x, rotations[index], own_kv, None, ops)
        hidden = ops.to_torch(ops.norm(self.norm, x))
        cases = hidden[:, None] + self.readout(hidden).unflatten(1, (2, -1))
        keep = self.keep(hidden).float().view(drafts, self.slots)
        return DrafterOutputs(
            cases.unflatten(0, (drafts, self.slots)), keep.masked_fill(inputs.beliefs[:, 1:] == 0, -100)
        )

    def _embed(self, inputs: DrafterInputs, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """[drafts, slots, hidden]. A slot gets the guess for its own token and for the one before."""
        width, beliefs = self.mask.shape, inputs.beliefs
        hard = F.rms_norm(embed(inputs.tokens.flatten()), width)
        soft = reference.hybrid_embedding(hard, self.mask, beliefs.flatten()).unflatten(0, beliefs.shape)
        shared = self.from_target(torch.cat([F.rms_norm(inputs.states, width), soft[:, 0]], dim=-1))
        own = self.from_guess(torch.cat([soft[:, :-1], soft[:, 1:]], dim=-1).flatten(0, 1))
        place = self.slot_embedding + beliefs[:, 1:, None] * self.belief_embedding
        return shared[:, None] + own.unflatten(0, (len(beliefs), -1)) + place


def likeliest(logits: Tensor, kept: Tensor, guessed: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best chances and their columns. The share `kept` of a row's chance goes to `guessed`."""
    chances = logits.float().softmax(dim=-1).mul_(1 - kept[:, None])
    return chances.scatter_add_(-1, guessed[:, None], kept[:, None]).topk(min(CANDIDATES, logits.shape[1]))


def proposals(
    logits: Tensor, keep: Tensor, guessed: Tensor, vocabularies: Tensor, likeliest: Callable = likeliest
) -> list[Proposal]:
    """From `logits` [drafts, slots, 2, columns], whose tokens are `vocabularies` [drafts, columns].

    `guessed` [drafts, slots] is the column of each token that the drafter was shown.
    """
    kept = F.pad(keep.sigmoid()[..., None], (0, 1))  # nothing is kept in the second case
    found = likeliest(logits.flatten(0, 2), kept.flatten(), guessed.repeat_interleave(2))
    best, columns = (each.unflatten(0, logits.shape[:3]) for each in found)
    tokens = vocabularies.gather(1, columns.flatten(1)).view(columns.shape)
    return [
        [Slot(*map(Candidates, *slot)) for slot in zip(*draft, strict=True)]
        for draft in zip(tokens.tolist(), best.tolist(), strict=True)
    ]

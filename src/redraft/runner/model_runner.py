"""Runs a packed step through the plain model, and hands each request its prediction."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Floats, Ints
from redraft.decoding.decoder import Prediction
from redraft.decoding.spans import Span
from redraft.engine.request import Request
from redraft.kernels.sampling import Reduced, Restriction, Sampling, ban_mask, reduce_logits
from redraft.models import drafter
from redraft.models.ops import Ops
from redraft.models.roles import NO_ROLES, Roles
from redraft.models.transformer import Transformer
from redraft.runner.feature_cache import FeatureCaches
from redraft.runner.kv_cache import KVPool
from redraft.runner.logit_edits import Edits, penalise, restriction, top_logprobs
from redraft.runner.packing import PackedStep, pack_requests, row_bounds, unpack
from redraft.runner.self_conditioning import ConditionedRequests, SoftEmbeddings
from redraft.utils.devices import check_device

T = TypeVar("T")


class ModelRunner:
    name = "plain PyTorch"
    ops_type = Ops
    logits_at_once = 2**24
    likeliest = staticmethod(drafter.likeliest)

    def __init__(self, model: Transformer, pool: KVPool) -> None:
        self.model, self.pool, self.ops = model, pool, self.ops_type()
        self.device, self.kv_tokens = pool.device, pool.tokens
        self.states: WeakKeyDictionary[Request, Tensor] | None = None
        self._features = FeatureCaches()
        self._conditioned, self.soft_embeddings = ConditionedRequests(), SoftEmbeddings()

    def predict(self, batch: Sequence[tuple[Request, Span]]) -> list[Prediction]:
        """dLLM-Cache runs one request at a time. All the others share a forward."""
        apart = {
            request: self._with_features(request, span)
            for request, span in batch
            if request.cache == "features"
        }
        together = [(request, span) for request, span in batch if request not in apart]
        predictions = self._together(together) if together else iter(())
        return [apart.get(request) or next(predictions) for request, _ in batch]

    def _together(self, batch: Sequence[tuple[Request, Span]]) -> Iterator[Prediction]:
        step = pack_requests(batch, self._conditioned.plan(batch))
        try:
            reduced, hidden = self.run(step)
        except Exception:
            check_device(self.device)
            raise
        if self.states is not None:
            hidden = hidden.clone()  # a CUDA graph would write over it
            for (request, _), rows in zip(batch, row_bounds(step.spans), strict=True):
                self.states[request] = hidden[rows]
        return unpack(reduced, step.spans)

    def apply(self, function: Callable[["ModelRunner"], T]) -> T:
        """How to reach the model, whether it is here or, under tensor parallelism, in other processes."""
        return function(self)

    def close(self) -> None:
        """The scheduler still refers to this object, so the tensors are let go by name."""
        del self.model, self.pool

    def replace_model(self, model: Transformer) -> None:
        """By one of the same shape. The pool's contents are then the caller's to forget."""
        self.model = model
        self._features = FeatureCaches()

    def prepare_to_serve(self, most_positions: int) -> None:
        """Does now whatever would otherwise hold up a step when its size is first met."""

    def keep_states(self) -> None:
        """From now on, `states` holds the final hidden states of each request's latest scored rows."""
        self.states = WeakKeyDictionary()

    def copy_slots(self, sources: Ints, targets: Ints) -> None:
        self.pool.copy(sources, targets)

    def sum_shards_with(self, total: Callable[[Tensor], Tensor]) -> None:
        self.ops.sum_over_shards = total

    @torch.no_grad()
    def logits(self, step: PackedStep) -> Tensor:
        """In a pool of its own, so that this never disturbs running requests."""
        pool = type(self.pool)(self.model.config, len(step.tokens), self.device, self.pool.dtype)
        hidden = self.hidden(step, pool)
        return self.model.logits(hidden).cpu() if self.model.scores else hidden

    @torch.inference_mode()
    def _with_features(self, request: Request, span: Span) -> Prediction:
        step = pack_requests([(request, span)])
        hidden = self._features.hidden(self.model, self.pool.dtype, request, step)
        reduced = self.reduce(hidden, step.sampling, step.with_entropy, step.edits, step.tempering)
        return next(unpack(reduced, [span]))

    @torch.inference_mode()
    def run(self, step: PackedStep) -> tuple[Floats, Tensor]:
        """What `reduce` gives, and the [scored rows, hidden] states that it comes from."""
        hidden = self.hidden(step)
        soft = torch.zeros_like(hidden) if step.conditioning else None
        reduced = self.reduce(hidden, step.sampling, step.with_entropy, step.edits, step.tempering, soft)
        if soft is not None:
            self.keep_soft_embeddings(step, soft)
        return reduced, hidden

    def keep_soft_embeddings(self, step: PackedStep, soft: Tensor) -> None:
        """Only the shard that holds the head has made them. The others add zeros."""
        assert step.conditioning
        share = self.ops.sum_over_shards
        self.soft_embeddings.keep(step.conditioning, share(soft) if share and len(soft) else soft)

    def hidden(self, step: PackedStep, pool: KVPool | None = None) -> Tensor:
        """[scored rows, hidden]: the final states."""
        fed = len(step.tokens)
        # One copy to the device: [fed] tokens, [fed] positions and [scored] rows.
        integers = self._to_device(np.concatenate([step.tokens, step.positions, step.rows]))
        tokens, positions, rows = integers.tensor_split([fed, 2 * fed])
        kv = (pool or self.pool).for_step(step.spans, step.pages)
        return self.model(tokens, self._beliefs(step), positions, kv, rows, self.ops, self._roles(step))

    def _roles(self, step: PackedStep) -> Roles:
        if step.open is None:
            return NO_ROLES
        adapted = None if step.adapted is None else self._to_device(step.adapted[:, None])
        soft = None
        if step.conditioning and step.conditioning.shown:
            inputs = torch.empty(len(step.tokens), self.model.config.hidden_size, device=self.device)
            soft = self.soft_embeddings.show(step.conditioning, inputs)
        return Roles(self._to_device(step.open[:, None]), adapted, soft)

    def reduce(
        self,
        hidden: Tensor,
        sampling: Floats | None,
        with_entropy: bool,
        edits: Edits | None = None,
        tempering: Floats | None = None,
        soft: Tensor | None = None,
    ) -> Floats:
        """[rows, hidden] to [Reduced, rows], followed by the rows of `top_logprobs` if any are asked for.

        `soft`, if given, is filled with the soft embedding of each row's distribution.
        """
        edits, mask_id = edits or {}, self.model.config.mask_id
        alternatives = max((edit.top_logprobs for edit in edits.values()), default=0)
        with_entropy = with_entropy or alternatives > 0
        fields = len(Reduced) if with_entropy else Reduced.ENTROPY
        reduced = torch.empty(fields + 2 * alternatives, len(hidden), device=self.device)
        for rows in self.row_chunks(len(hidden)):
            logits = self.score(hidden[rows])
            own = {row - rows.start: edit for row, edit in edits.items() if rows.start <= row < rows.stop}
            if own:
                ban_mask(logits, mask_id)
                penalise(logits, own)
            if tempering is not None:
                logits /= self._to_device(tempering[rows, None])
            limits = restriction(logits, own)
            if alternatives:
                reduced[fields:, rows] = top_logprobs(logits, own, alternatives)
            settings = None if sampling is None else Sampling(*self._to_device(sampling[:, rows]))
            reduced[:fields, rows] = self.reduce_logits(logits, settings, with_entropy, limits)
            if soft is not None:
                soft[rows] = self.ops.soft_embed(self.model.embedding, logits)
        return reduced.cpu().numpy()

    def score(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def reduce_logits(
        self, logits: Tensor, sampling: Sampling | None, with_entropy: bool, limits: Restriction | None
    ) -> Tensor:
        """For a self-conditioning model, it must leave probabilities in `logits`."""
        return reduce_logits(logits, sampling, self.model.config.mask_id, with_entropy, limits)

    def row_chunks(self, rows: int) -> Iterator[slice]:
        """Logits are made a few rows at a time, so that their memory does not grow with the batch."""
        size = max(self.logits_at_once // self.model.config.vocab_size // 32, 1) * 32
        return (slice(start, start + size) for start in range(0, rows * self.model.scores, size))

    def _beliefs(self, step: PackedStep) -> Tensor | None:
        """A masked position's token is the mask's, so only beliefs in between need the hybrid embedding."""
        return self._to_device(step.beliefs) if (step.beliefs % 1).any() else None

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

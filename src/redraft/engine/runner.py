"""Packs a step's spans into one batch, runs the model, and hands each request its prediction."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Prediction
from redraft.decoding.spans import Span
from redraft.engine.kv import KVPool
from redraft.engine.request import Request
from redraft.kernels.sampling import Sampling, noise_offsets, reduce_logits
from redraft.models.transformer import Transformer

LOGITS_AT_ONCE = 2**24


class Runner:
    def __init__(self, model: Transformer, pool: KVPool) -> None:
        self.model, self.pool = model, pool
        self.device = pool.memory.device

    @torch.inference_mode()
    def predict(self, batch: Sequence[tuple[Request, Span]]) -> list[Prediction]:
        requests, spans = zip(*batch, strict=True)
        hidden = self.hidden(
            [request.canvas for request in requests], spans, [r.slots.start for r in requests]
        )
        reduced = self._reduce(hidden, self._sampling(batch)).cpu().numpy()
        tokens, top_tokens = reduced[::2].astype(np.int64)
        columns = tokens, reduced[1], top_tokens, reduced[3]
        bounds = pairwise(accumulate((len(span.rows) for span in spans), initial=0))
        return [Prediction(*(column[start:stop] for column in columns)) for start, stop in bounds]

    def hidden(self, canvases: Sequence[Canvas], spans: Sequence[Span], bases: Sequence[int]) -> Tensor:
        """The final hidden states of every span's scored rows."""
        tokens, beliefs, positions, slots, rows = [], [], [], [], []
        offset = 0
        for canvas, span, base in zip(canvases, spans, bases, strict=True):
            tokens.append(canvas.inputs[span.start : span.stop])
            beliefs.append(canvas.beliefs[span.start : span.stop])
            positions.append(np.arange(span.start, span.stop))
            slots.append(positions[-1] + base)
            rows.append(span.rows - span.start + offset)
            offset += span.stop - span.start
        packed = self._to_device(np.concatenate(tokens + positions + slots + rows))
        token_ids, position_ids, slot_ids, row_ids = packed.tensor_split([offset, 2 * offset, 3 * offset])
        belief = np.concatenate(beliefs)
        # A masked position's token is the mask's, so only beliefs in between need the hybrid embedding.
        soft = self._to_device(belief) if (belief % 1).any() else None
        return self.model(token_ids, soft, position_ids, self.pool.attends(spans, bases, slot_ids), row_ids)

    def _reduce(self, hidden: Tensor, sampling: Sampling | None) -> Tensor:
        """A few rows at a time, so that memory for logits does not grow with the batch."""
        config = self.model.config
        reduced = hidden.new_empty(4, len(hidden))
        size = max(LOGITS_AT_ONCE // config.vocab_size, 1)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            logits = self.model.head(hidden[rows])
            if config.mask_id is not None:
                logits[:, config.mask_id] = -torch.inf
            reduced[:, rows] = reduce_logits(
                logits, sampling and Sampling(*(column[rows] for column in sampling))
            )
        return reduced

    def _sampling(self, batch: Sequence[tuple[Request, Span]]) -> Sampling | None:
        if not any(request.options.temperature for request, _ in batch):
            return None
        settings, offsets = [], []
        for request, span in batch:
            options, canvas, positions = (
                request.options,
                request.canvas,
                request.read.positions[: len(span.rows)],
            )
            settings.append(
                [options.temperature, options.top_p, min(options.top_k, self.model.config.vocab_size)]
            )
            offsets.append(noise_offsets(canvas.seed, positions, canvas.remasks[positions]))
        columns = np.repeat(np.array(settings, np.float32), [len(each) for each in offsets], axis=0).T
        temperature, top_p, top_k = self._to_device(columns)
        return Sampling(temperature, top_p, top_k, self._to_device(np.concatenate(offsets)))

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

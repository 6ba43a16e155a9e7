"""Runs a packed step through the plain model, and hands each request its prediction."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Floats
from redraft.decoding.decoder import Prediction
from redraft.decoding.spans import Span
from redraft.engine.kv import KVPool
from redraft.engine.packing import PackedStep, pack_requests
from redraft.engine.request import Request
from redraft.kernels.sampling import Sampling, reduce_logits
from redraft.models.transformer import Transformer


class Runner:
    name = "plain PyTorch"
    logits_at_once = 2**24

    def __init__(self, model: Transformer, pool: KVPool) -> None:
        self.model, self.pool = model, pool
        self.device = pool.memory.device

    def predict(self, batch: Sequence[tuple[Request, Span]]) -> list[Prediction]:
        reduced = self.run(pack_requests(batch))
        columns = [*reduced]
        columns[0], columns[2] = reduced[:4:2].astype(np.int64)
        bounds = pairwise(accumulate((len(span.rows) for _, span in batch), initial=0))
        return [Prediction(*(column[start:stop] for column in columns)) for start, stop in bounds]

    @torch.inference_mode()
    def run(self, step: PackedStep) -> Floats:
        """The columns of a `Prediction`."""
        return self.reduce(self.hidden(step), step.sampling, step.spread)

    def hidden(self, step: PackedStep) -> Tensor:
        """The final hidden states of the scored rows."""
        fed = len(step.tokens)
        integers = self._to_device(np.concatenate([step.tokens, step.positions, step.slots, step.rows]))
        tokens, positions, slots, rows = integers.tensor_split([fed, 2 * fed, 3 * fed])
        # A masked position's token is the mask's, so only beliefs in between need the hybrid embedding.
        beliefs = self._to_device(step.beliefs) if (step.beliefs % 1).any() else None
        return self.model(tokens, beliefs, positions, self.pool.attends(step.spans, step.bases, slots), rows)

    def reduce(self, hidden: Tensor, sampling: Floats | None, spread: bool) -> Floats:
        reduced = torch.empty(6 if spread else 4, len(hidden), device=self.device)
        for rows in self.row_chunks(len(hidden)):
            settings = None if sampling is None else Sampling(*self._to_device(sampling[:, rows]))
            reduced[:, rows] = reduce_logits(
                self.model.head(hidden[rows]), settings, self.model.config.mask_id, spread
            )
        return reduced.cpu().numpy()

    def row_chunks(self, rows: int) -> Iterator[slice]:
        """Logits are made a few rows at a time, so that their memory does not grow with the batch."""
        size = max(self.logits_at_once // self.model.config.vocab_size // 32, 1) * 32
        return (slice(start, start + size) for start in range(0, rows, size))

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

"""Examples as token ids, and the order in which a run meets them."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redraft.errors import require
from redraft.models.checkpoint import Checkpoint
from redraft.rows import Columns, Row, read_rows
from redraft.training.distill import DISTILLED_KEY, DISTILLED_VERSION
from redraft.training.recipe import Recipe

log = logging.getLogger(__name__)

BUCKET_BATCHES = 32


class Example(NamedTuple):
    tokens: NDArray[np.int32]  # the prompt, the reply and the end-of-turn token
    prompt_length: int


def read_examples(data: str, recipe: Recipe, source: Checkpoint, most: int | None = None) -> list[Example]:
    """An example that is too long is left out and counted: cut short, it would teach the model to stop."""
    rows = read_rows(data, Columns(recipe.prompt_column, recipe.response_column))[:most]
    examples = [encode_example(row, source) for row in rows]
    limit = min(recipe.max_length, source.config.context)
    kept = [example for example in examples if len(example.tokens) <= limit]
    require(kept, f"every example in {data} is longer than {limit} tokens; raise max_length")
    if len(kept) < len(examples):
        log.warning("%s: left out %d examples longer than %d tokens", data, len(examples) - len(kept), limit)
    return kept


def encode_example(row: Row, checkpoint: Checkpoint) -> Example:
    with row.blamed():
        require(row.get(DISTILLED_KEY) in (None, DISTILLED_VERSION), "a later Redraft wrote this; upgrade")
        prompt = checkpoint.tokenizer.encode_chat(row.question())
        tokens = [*prompt, *checkpoint.tokenizer.encode_reply(row.response()), checkpoint.stop_ids[0]]
    return Example(np.array(tokens, np.int32), len(prompt))


class BatchOrder:
    """A pure function of the seed and the step, so a resumed run needs no saved position.

    Batches hold examples of similar length. With `copies`, each example occurs that many times an epoch:
    index i stands for copy i // len(examples) of example i % len(examples).
    """

    def __init__(self, examples: Sequence[Example], batch_size: int, copies: int, seed: int) -> None:
        self.lengths = np.tile([len(example.tokens) for example in examples], copies)
        self.batch_size, self.seed = batch_size, seed
        self.per_epoch = -(-len(self.lengths) // batch_size)
        self._epoch = lru_cache(1)(self._shuffle)

    def __getitem__(self, step: int) -> NDArray[np.int64]:
        epoch, index = divmod(step, self.per_epoch)
        return self._epoch(epoch)[index]

    def _shuffle(self, epoch: int) -> list[NDArray[np.int64]]:
        rng = np.random.default_rng([self.seed, epoch])
        batches = []
        for bucket in _chunks(rng.permutation(len(self.lengths)), BUCKET_BATCHES * self.batch_size):
            batches += _chunks(bucket[np.argsort(self.lengths[bucket], kind="stable")], self.batch_size)
        return [batches[index] for index in rng.permutation(len(batches))]


def _chunks(values: NDArray[np.int64], size: int) -> list[NDArray[np.int64]]:
    return [values[start : start + size] for start in range(0, len(values), size)]

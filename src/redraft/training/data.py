"""Examples as token ids, and the order in which a run meets them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redraft.errors import require
from redraft.models.checkpoint import Checkpoint
from redraft.rows import Row
from redraft.training.distill import DISTILLED_KEY, DISTILLED_VERSION, question_of

BUCKET_BATCHES = 32


class Example(NamedTuple):
    tokens: NDArray[np.int32]  # the prompt, the reply and the end-of-turn token
    prompt_length: int


def encode_example(row: Row, checkpoint: Checkpoint) -> Example:
    with row.blamed():
        require(row.get(DISTILLED_KEY) in (None, DISTILLED_VERSION), "a later Redraft wrote this; upgrade")
        messages, question = row.messages(), question_of(row)
        reply = (
            messages[-1].get("content") if len(question) < len(messages) else row.get("response", "answer")
        )
        require(
            isinstance(reply, str), 'a row needs a "response" (text), or messages that end with the assistant'
        )
        prompt = checkpoint.tokenizer.encode_chat(question)
        tokens = [*prompt, *checkpoint.tokenizer.encode_reply(reply), checkpoint.stop_ids[0]]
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

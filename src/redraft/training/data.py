"""Examples as token ids, and the order in which a run meets them."""

import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from redraft.batch import version_1
from redraft.checkpoint.checkpoint import Checkpoint
from redraft.data.formats import is_plain_text
from redraft.data.rows import Columns, Row, check_conversations, read_rows
from redraft.errors import require
from redraft.training.examples import Example, ExampleEncoder, is_marked_up
from redraft.training.recipe import Recipe

log = logging.getLogger(__name__)

BUCKET_BATCHES = 32


def read_examples(data: str, recipe: Recipe, source: Checkpoint, most: int | None = None) -> list[Example]:
    """A reply that is too long is left out and counted: cut short, it would teach the model to stop."""
    rows = read_rows(data, Columns(recipe.prompt_column, recipe.response_column))[:most]
    if is_plain_text(data):
        rows = [Row({"text": row.fields["prompt"]}, row.source) for row in rows]
    check_conversations([row for row in rows if not is_marked_up(row)], data)
    encoder = ExampleEncoder(source, min(recipe.max_length, source.config.context))
    examples = []
    for row in rows:
        with row.blamed():
            examples += encoder.encode(row)

    too_long, limit = encoder.too_long, encoder.limit
    require(
        examples or not too_long, f"every example in {data} is longer than {limit} tokens; raise max_length"
    )
    require(examples, f"every reply in {data} is marked as not to be learnt")
    if too_long:
        message = "%s: left out %d examples longer than %d tokens, the first from %s"
        log.warning(message, data, len(too_long), limit, too_long[0].removeprefix(f"{data}, "))
    if encoder.unwanted:
        log.warning("%s: left out %d replies that are marked as not to be learnt", data, encoder.unwanted)
    return examples


def read_version_1_examples(data: str, recipe: Recipe, source: Checkpoint) -> list[Example]:
    """As a run that Redraft 0.1.0 began has read them, so that it can be finished as it was begun."""
    encoder, examples = version_1.Encoder(source), []
    for row in read_rows(data, Columns(recipe.prompt_column, recipe.response_column)):
        with row.blamed():
            prompt = encoder.prompt(row)
            tokens = [*prompt, *encoder.reply(row), source.stop_ids[0]]
        if len(tokens) <= min(recipe.max_length, source.config.context):
            examples.append(Example(np.array(tokens, np.int32), len(prompt)))
    return examples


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

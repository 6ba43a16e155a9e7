"""What all decoders share. A decoder is a generator: it yields a `Read`, is sent the model's `Prediction`,
and edits its canvas."""

from collections.abc import Generator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.proposal import Guess
from redraft.decoding.tree import DraftTree

Chosen = NDArray[np.bool_] | Ints  # indexes a prediction's arrays, in ascending order
UNREAD = np.zeros(0, np.float32)


class Read(NamedTuple):
    """What a decoder asks of one forward. Where a field is None, the model's own way holds."""

    window: range  # the positions being decoded
    positions: Ints  # those of them to predict, ascending
    tree: DraftTree | None = None  # drafts to check too; each node adds an entry to the prediction
    # Under either, the text before the window is causal. An open window's positions all see one another.
    attention: Literal["causal", "open"] | None = None
    shift: bool | None = None  # whether a position is predicted by the output of the one before
    keep_kv: bool = True  # whether later reads may reuse the window's KV. An open window's never is.
    # By the prediction's entry, the only tokens that may be chosen there: a bit each, the lowest first.
    allowed: Mapping[int, bytes] | None = None
    # The rows' distribution is softmax(logits / temperature), whatever the request's own temperature: the
    # sample, both confidences, the entropy and the next read's self-conditioning are all of that.
    temperature: float | None = None
    # Whether the open window's input includes the soft embedding of this request's previous read,
    # which had the same window and read all of its positions.
    self_conditioned: bool = False
    adapter: bool = False  # whether the model's draft adapter acts on the open window's rows


class Prediction(NamedTuple):
    """One entry for each position read. At temperature 0 the sample is the top token."""

    tokens: Ints
    confidence: Floats
    top_tokens: Ints
    top_confidence: Floats
    # Only a decoder that `needs_entropy` can count on these.
    entropy: Floats = UNREAD
    margin: Floats = UNREAD  # the top probability less the second
    # [entries, 2, top_logprobs]: the likeliest tokens and their log-probabilities, if a request asks.
    alternatives: Floats = UNREAD


# A `Read` is answered with a `Prediction`, and a `Guess` with a drafter's `Proposal`.
Steps = Generator[Read | Guess, Any, None]


@dataclass(frozen=True)
class Decoder:
    name: ClassVar[str]
    revises: ClassVar[bool] = False  # whether a committed token can change again
    causal: ClassVar[bool] = False  # whether it is for autoregressive models alone
    needs_entropy: ClassVar[bool] = False
    # Whether it keeps to `canvas.constraint` itself. Any other is held to it by `ConstrainedDecoding`.
    follows_constraint: ClassVar[bool] = False
    # Published as one block with no cache, which on a bidirectional model are then its defaults.
    whole_answer: ClassVar[bool] = False

    @property
    def reach(self) -> int:
        """How many finished blocks it may still reopen."""
        return 0

    @property
    def adapts(self) -> bool:
        """Whether the engine decides how much of its drafts is checked."""
        return False

    @property
    def draft_passes(self) -> int:
        return 0

    def fill(self, canvas: Canvas, block: range) -> Steps:
        """Leaves no mask in the block, nor before it."""
        raise NotImplementedError

    def decode(self, canvas: Canvas) -> Steps:
        end = canvas.start
        while end < canvas.answer_end:
            block = canvas.block_at(end)
            canvas.final = reachable = canvas.blocks_back(block, self.reach)
            yield from self.fill(canvas, block)
            end = block.stop
            if canvas.holds_stop(range(reachable, end)):
                break
        canvas.final = end

    def anchor(self, canvas: Canvas, window: range) -> Steps:
        """A shifted model predicts a window's first token from outside it, where an approximate cache
        does not recompute. Fast-dLLM spends the forward that refreshes the cache on that token alone."""
        if canvas.anchored and canvas.masked[window.start]:
            first = np.array([window.start])
            prediction = yield Read(window, first)
            canvas.commit(first, prediction.tokens, prediction.confidence)

    def __str__(self) -> str:
        settings = ",".join(
            f"{key}={value if isinstance(value, str) else str(value).lower()}"
            for key, value in asdict(self).items()
        )
        return f"{self.name}:{settings}" if settings else self.name


def or_most_confident(chosen: NDArray[np.bool_], confidence: Floats, canvas: Canvas) -> Chosen:
    """A rule that selects nothing falls back on one token, so that every forward makes progress."""
    if chosen.any():
        return chosen
    canvas.fallbacks += 1
    return confidence.argmax(axis=0, keepdims=True)


def ranks(certainty: Floats) -> Ints:
    """1 for the most certain; ties go to the left."""
    return (-certainty).argsort(kind="stable").argsort() + 1

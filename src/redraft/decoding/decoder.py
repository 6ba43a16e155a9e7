"""What all decoders share. A decoder is a generator: it yields a `Read`, is sent the model's `Prediction`,
and edits its canvas."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.proposal import Guess
from redraft.decoding.traits import ModelTraits
from redraft.decoding.tree import DraftTree

Chosen = NDArray[np.bool_] | Ints  # indexes a prediction's arrays, in ascending order
UNREAD = np.zeros(0, np.float32)
# Only a step is counted and traced. An aside, such as a block's seed, shows in the step after it,
# and a check's verdict in the step that made the draft.
Role = Literal["step", "aside", "check"]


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
    role: Role = "step"
    sub_block: range | None = None  # the part of the window that an approximate cache may feed alone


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

    def overwritten(
        self,
        entries: NDArray[np.bool_],
        tokens: Ints,
        confidence: Floats | float,
        entropy: float | None = None,
    ) -> "Prediction":
        """A copy in which `entries` predict `tokens`, as surely by every measure as `confidence` says."""
        values = {
            "tokens": tokens,
            "top_tokens": tokens,
            "confidence": confidence,
            "top_confidence": confidence,
        }
        if len(self.entropy):
            surprise = -np.log(np.maximum(confidence, 1e-38))
            values |= {"margin": confidence, "entropy": surprise if entropy is None else entropy}
        columns = {name: getattr(self, name).copy() for name in values}
        for name, column in columns.items():
            column[entries] = values[name]
        return self._replace(**columns)


# A `Read` is answered with a `Prediction`, and a `Guess` with a drafter's `Proposal`.
Steps = Generator[Read | Guess, Any, None]


@dataclass(frozen=True)
class Decoder:
    name: ClassVar[str]
    revises: ClassVar[bool] = False  # whether a committed token can change again
    causal: ClassVar[bool] = False  # whether it takes each token from the output of the one before
    uniform_noise: ClassVar[bool] = False  # whether it denoises random tokens, and not masks
    uses_edit_tokens: ClassVar[bool] = False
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
        """Whether the engine decides how far ahead it drafts."""
        return False

    @property
    def draft_passes(self) -> int:
        return 0

    def for_model(self, model: ModelTraits) -> "Decoder":
        """The form that it takes on this model."""
        return self

    def overhang(self, block_size: int) -> int:
        """If its windows keep to no grid, how many positions past the answer's limit they may reach."""
        return 0

    def fill(self, canvas: Canvas, block: range) -> Steps:
        """Leaves no mask in the block, nor before it."""
        raise NotImplementedError

    def decode(self, canvas: Canvas) -> Steps:
        end = canvas.start
        while end < canvas.answer_end:
            block = canvas.block_at(end)
            canvas.final = reachable = canvas.blocks_back(block, self.reach)
            yield from self.seed(canvas, block)
            if len(canvas.masks_in(block)):
                yield from self.fill(canvas, block)
            end = block.stop
            if canvas.holds_stop(range(reachable, end)):
                break
        canvas.final = end

    def seed(self, canvas: Canvas, window: range) -> Steps:
        """A seeded model's block starts with the token that the finished text predicts."""
        if canvas.takes_seed(window.start) and canvas.masked[window.start]:
            read = seed_read(canvas, window.start)
            prediction = yield read
            canvas.commit(read.positions, prediction.tokens, prediction.confidence)

    def anchor(self, canvas: Canvas, window: range) -> Steps:
        """A shifted model predicts a window's first token from outside it, where an approximate cache
        does not recompute. Fast-dLLM spends the forward that refreshes the cache on that token alone."""
        if canvas.anchored and canvas.masked[window.start]:
            first = np.array([window.start])
            prediction = yield Read(window, first)
            canvas.commit(first, prediction.tokens, prediction.confidence)

    def __str__(self) -> str:
        own_first = sorted(fields(self), key=lambda each: bool(each.kw_only))
        settings = ",".join(
            f"{each.name}={value if isinstance(value, str) else str(value).lower()}"
            for each in own_first
            if (value := getattr(self, each.name)) != each.default or not each.metadata.get("quiet")
        )
        return f"{self.name}:{settings}" if settings else self.name


def quiet(default: Any) -> Any:
    """A setting that is left out of the spec at its default. Jobs are known by their decoder's spec."""
    return field(default=default, kw_only=True, metadata={"quiet": True})


def seed_read(canvas: Canvas, position: int) -> Read:
    attention: Literal["causal"] | None = "causal" if canvas.model.causal_context else None
    return Read(
        range(position, position + 1), np.array([position]), None, attention, shift=True, role="aside"
    )


def or_most_confident(chosen: NDArray[np.bool_], confidence: Floats, canvas: Canvas) -> Chosen:
    """A rule that selects nothing falls back on one token, so that every forward makes progress."""
    if chosen.any():
        return chosen
    canvas.fallbacks += 1
    return confidence.argmax(axis=0, keepdims=True)


def ranks(certainty: Floats) -> Ints:
    """1 for the most certain; ties go to the left."""
    return (-certainty).argsort(kind="stable").argsort() + 1

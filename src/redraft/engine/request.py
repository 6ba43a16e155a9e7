"""One prompt's way through the engine. It touches no tensors."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

import numpy as np

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.decoding import Decoder, parse_decoder
from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.decoder import Prediction, Read
from redraft.decoding.grid import BlockGrid
from redraft.decoding.proposal import Guess, Proposal
from redraft.decoding.spans import Span, bidirectional_span, block_causal_span
from redraft.decoding.trace import Snapshot, Step
from redraft.engine.options import Options
from redraft.engine.output import FinishReason, Output
from redraft.engine.pages import slots_at
from redraft.errors import require
from redraft.models.config import ModelConfig

# A bidirectional model's canvas costs memory and changes the answer, so its default is short.
DEFAULT_MAX_TOKENS = {"block_causal": 2048, "full": 256}
DRAFT_SLOTS = 8  # the most that a drafter may have


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    steps: int  # denoising forwards
    forwards: int  # every call of the model
    positions_fed: int = field(compare=False)  # to all of them together
    rollbacks: int
    fallbacks: int
    logprobs: list[float] = field(compare=False, repr=False)  # of each token, when it was last committed
    cached_tokens: int = field(compare=False)  # of the prompt, taken from earlier requests
    seconds: float = field(compare=False)
    trace: list[Step] | None = field(repr=False)
    draft_forwards: int = field(default=0, compare=False)  # calls of the drafter


class Request:
    def __init__(
        self, prompt: Sequence[int], options: Options, checkpoint: Checkpoint, default: Decoder
    ) -> None:
        self.config = config = checkpoint.config
        self.options = options
        self.decoder = parse_decoder(options.decoder or default)
        whole = self.decoder.whole_answer and config.attention == "full"
        self.cache = options.cache or ("none" if whole else "dual")
        max_tokens, length, grid, suffix = measure(prompt, options, checkpoint, whole)
        stop_ids = frozenset(() if options.ignore_eos else checkpoint.stop_ids)
        # Without a seed, sampling differs each time but greedy decoding, RDD's included, does not.
        seed = (
            options.seed if options.seed is not None else secrets.randbits(63) if options.temperature else 0
        )
        self.canvas = Canvas(
            prompt,
            length,
            grid,
            mask_id=config.mask_id or 0,
            stop_ids=stop_ids,
            seed=int(seed) % 2**64,
            anchored=config.shift and config.attention == "full" and self.cache in ("prefix", "dual"),
            suffix=suffix,
        )
        self.output = Output(checkpoint.tokenizer, stop_ids, options.stop, max_tokens, prompt)
        self.trace: list[Step] | None = [] if options.trace else None
        self.steps = self.forwards = self.draft_forwards = self.positions_fed = self.cached_tokens = 0
        self.pages: list[int] = []  # its share of the KV pool, which is its own only while it runs
        self.done = False
        self.error: BaseException | None = None
        self.on_step: Callable[[Request], None] | None = None  # called by whichever thread advances it
        self.started = self.ended = 0.0

        self._decoding = self.decoder.decode(self.canvas)
        self.read: Read
        self.guess: Guess | None = None  # while the decoder waits for the drafter
        self.drafter_helped = False  # with the present draft
        self._resume(None)
        self._cached_window: range | None = None

    def slots_needed(self) -> int:
        """For the next step. A bidirectional model needs all from the start, so is never pre-empted."""
        canvas, config = self.canvas, self.config
        if self.cache == "features":
            return canvas.length * pool_slots_per_position(config)
        if config.attention == "full":
            return canvas.length
        return min(
            canvas.grid.end(self.read.window.stop - 1)
            + DRAFT_SLOTS * bool(self.decoder.draft_passes)
            + len(self.read.tree or ()),
            canvas.length,
        )

    def forget_kv(self) -> None:
        self.pages, self.canvas.unchanged, self._cached_window = [], 0, None

    def next_span(self) -> Span:
        canvas, read, cache, shift = self.canvas, self.read, self.cache, self.config.shift
        if self.config.attention == "block_causal":
            return block_causal_span(canvas, read, cache, shift)
        return bidirectional_span(canvas, read, cache, shift, refresh=read.window != self._cached_window)

    @property
    def shares_prefixes(self) -> bool:
        return self.options.prefix_cache and self.cache != "none"

    def predicted(self, span: Span, read: Read | None = None) -> Ints:
        """The position that each of the span's scored rows predicts."""
        positions = (read or self.read).positions[: len(span.rows)]
        return positions + np.array([0, *span.tree.depths]) if span.tree else positions

    def advance(self, span: Span, prediction: Prediction) -> None:
        canvas, read = self.canvas, self.read
        self.forwards += 1
        self.positions_fed += span.stop - span.start
        canvas.unchanged, self._cached_window = span.stop, read.window
        if not len(span.rows):
            return
        require(
            math.isfinite(prediction.top_confidence.sum()),
            "the model's output is not finite; check its weights",
        )
        self.steps += 1
        before, was_final = Snapshot(canvas) if self.options.trace else None, canvas.final
        self.drafter_helped = False
        self._resume(prediction)
        if before and self.trace is not None:
            self.trace.append(before.step(read._replace(positions=self.predicted(span, read)), prediction))
        self.output.extend(canvas.tokens[was_final : canvas.final].tolist())
        self.done |= self.output.hit_stop_string
        self.ended = time.perf_counter()

    def revise(self, proposal: Proposal) -> None:
        """An empty proposal tells the decoder to do without the drafter."""
        self.draft_forwards += bool(proposal)
        self.drafter_helped |= bool(proposal)
        self._resume(proposal)

    def accepted_slots(self, span: Span) -> list[list[int]]:
        """(from, to) for the keys and values of accepted draft tokens that do not lie where they belong."""
        if not span.tree or self.error:
            return []
        first = span.stop - len(span.tree)
        moved = [
            (first + node, first + depth) for depth, node in enumerate(self.canvas.path) if node != depth
        ]
        return slots_at(self.pages, np.array(moved)).tolist() if moved else []

    def _resume(self, answer: Prediction | Proposal | None) -> None:
        self.guess = None
        try:
            asked = self._decoding.send(answer)
        except StopIteration:
            self.done = True
            return
        if isinstance(asked, Guess):
            self.guess = asked
        else:
            self.read = asked

    def logprobs(self, start: int, stop: int) -> list[float]:
        confidence = self.canvas.confidence[self.canvas.prompt_length :][start:stop]
        return np.log(confidence.clip(min=1e-38)).tolist()

    def result(self) -> Result:
        if self.error:
            raise self.error
        output, canvas = self.output, self.canvas
        assert output.finish_reason, "the request has not finished"
        return Result(
            text=output.text,
            token_ids=output.token_ids,
            finish_reason=output.finish_reason,
            prompt_tokens=canvas.prompt_length,
            steps=self.steps,
            forwards=self.forwards,
            positions_fed=self.positions_fed,
            rollbacks=canvas.rollbacks,
            fallbacks=canvas.fallbacks,
            logprobs=self.logprobs(0, len(output.token_ids)),
            cached_tokens=self.cached_tokens,
            seconds=self.ended - self.started,
            trace=self.trace,
            draft_forwards=self.draft_forwards,
        )


class Extent(NamedTuple):
    max_tokens: int
    length: int  # of the canvas: whole blocks, unless a suffix fixes where the answer ends
    grid: BlockGrid
    suffix: list[int]


def measure(
    prompt: Sequence[int], options: Options, checkpoint: Checkpoint, one_block: bool = False
) -> Extent:
    """Refuses a prompt that the model cannot read, or that leaves too little room."""
    config = checkpoint.config
    check_token_ids(prompt, config)
    check_decoder(options, checkpoint)
    require(
        not options.suffix or config.attention == "full", "suffix needs a bidirectional model, such as LLaDA"
    )
    require(
        options.cache != "features" or config.attention == "full",
        "the features cache is for bidirectional models; this one's own cache is exact, so leave cache unset",
    )
    suffix = checkpoint.tokenizer.encode_reply(options.suffix) if options.suffix else []
    room = config.context - len(prompt) - len(suffix)
    require(
        room > 0,
        f"the prompt's {len(prompt) + len(suffix)} tokens leave no room for an answer in the model's "
        f"context of {config.context}; shorten the prompt",
    )
    max_tokens = options.max_tokens or min(DEFAULT_MAX_TOKENS[config.attention], room)
    require(
        max_tokens <= room,
        f"the prompt's {len(prompt) + len(suffix)} tokens plus max_tokens={max_tokens} exceed the model's "
        f"context of {config.context}; shorten the prompt or lower max_tokens",
    )
    block_size = options.block_size or (max_tokens if one_block else config.block_size)
    grid = config.block_grid(len(prompt), min(block_size, config.context))
    end = len(prompt) + max_tokens
    length = end + len(suffix) if suffix else min(grid.end(end - 1), config.context)
    return Extent(max_tokens, length, grid, suffix)


def pool_slots_per_position(config: ModelConfig) -> int:
    """The features cache lies outside the pool, so a request that has one pays for it in pages.

    It holds each layer's output as well as its KV, and a GPU can spare only a third of the pool's size.
    """
    return 3 * (1 + -(-config.hidden_size // (config.kv_heads * config.head_dim)))


def check_decoder(options: Options, checkpoint: Checkpoint) -> None:
    config, decoder = checkpoint.config, parse_decoder(options.decoder or checkpoint.default_decoder)
    block_size = options.block_size or config.block_size
    if config.mask_id is None:
        require(
            not decoder.revises,
            f"{checkpoint.name} is autoregressive, and {decoder.name} needs a diffusion model: name one, "
            'such as the embedded one (--model tiny, or LLM("tiny")), or leave decoder unset',
        )
        require(block_size == 1, f"{checkpoint.name} is autoregressive, so leave block_size unset")
    require(
        not decoder.causal or (config.shift and config.attention == "block_causal" and block_size == 1),
        f"{decoder.name} is for autoregressive models, and {checkpoint.name} decodes blocks; "
        "leave decoder unset",
    )


def check_token_ids(ids: Sequence[int], config: ModelConfig) -> None:
    require(len(ids), "the prompt is empty")
    integers = all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids)))
    require(
        integers and min(ids) >= 0 and max(ids) < config.vocab_size,
        f"token ids must be integers from 0 to {config.vocab_size - 1}",
    )

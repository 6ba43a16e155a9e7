"""One prompt's way through the engine. It touches no tensors."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.decoding import Decoder
from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.constrained import ConstrainedDecoding
from redraft.decoding.decoder import Prediction, Read, Steps
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.proposal import Guess, Proposal
from redraft.decoding.spans import Span, bidirectional_span, block_causal_span, sub_block_span
from redraft.decoding.trace import Recorder, Step
from redraft.engine.extent import measure, pool_slots_per_position
from redraft.engine.options import Options
from redraft.engine.output import Output
from redraft.engine.pages import slots_at
from redraft.engine.prompt import ChatIds, constraint_of, tools_of
from redraft.engine.reply import read_reply
from redraft.engine.result import Alternatives, Result
from redraft.engine.suitability import routing_block, traits_of
from redraft.engine.top_logprobs import TopLogprobs
from redraft.errors import require

DRAFT_SLOTS = 8  # the most that a drafter may have


class Request:
    def __init__(
        self, prompt: Sequence[int], options: Options, checkpoint: Checkpoint, default: Decoder
    ) -> None:
        require(options.n == 1, "this gives one answer; leave n unset, or use generate or chat")
        self.config = config = checkpoint.config
        max_tokens, length, grid, suffix, self.decoder = measure(prompt, options, checkpoint, default)
        if config.edit_tokens and not self.decoder.uses_edit_tokens:  # it would take them for text
            banned = dict.fromkeys(config.edit_tokens, -100.0)
            options = replace(options, logit_bias=banned | (options.logit_bias or {}))
        self.options, self.is_chat, self.tools = options, isinstance(prompt, ChatIds), tools_of(options)
        whole = self.decoder.whole_answer and config.attention == "full"
        self.cache = options.cache or ("none" if whole else "dual")
        stop_ids = {*(() if options.ignore_eos else checkpoint.stop_ids), *options.stop_token_ids}
        self.canvas = Canvas(
            prompt,
            length,
            grid,
            mask_id=config.mask_id or 0,
            stop_ids=stop_ids,
            seed=_seed(options),
            anchored=config.shift and config.attention == "full" and self.cache in ("prefix", "dual"),
            suffix=suffix,
            constraint=constraint_of(prompt, options, checkpoint),
            model=traits_of(config),
            max_tokens=max_tokens,
            temperature=options.temperature,
        )
        self.output = Output(checkpoint.tokenizer, stop_ids, options.stop, max_tokens, prompt)
        self._output_end = len(prompt)  # the position up to which the output has been given the final tokens
        self._top_logprobs = TopLogprobs(self.canvas, options.top_logprobs)
        self._recorder = Recorder(self.canvas) if options.trace else None

        self.steps = self.forwards = self.draft_forwards = self.positions_fed = self.cached_tokens = 0
        self.pages: list[int] = []  # its share of the KV pool, which is its own only while it runs
        self.kv_grid: BlockGrid = grid  # the blocks under which its KV was computed
        self._cached_window: range | None = None
        self.done = False
        self.error: BaseException | None = None
        self.on_step: Callable[[Request], None] | None = None  # called by whichever thread advances it
        self.started = self.ended = 0.0

        self._decoding = _start_decoding(self.decoder, self.canvas)
        self.read: Read
        self.guess: Guess | None = None  # while the decoder waits for the drafter
        self.drafter_helped = False  # with the present draft
        self._resume(None)

    def slots_needed(self) -> int:
        """For the next step. A bidirectional model needs all from the start, so is never pre-empted."""
        canvas, config = self.canvas, self.config
        if self.cache == "features":
            return canvas.length * pool_slots_per_position(config)
        if config.attention == "full":
            return canvas.length
        drafts = DRAFT_SLOTS * bool(self.decoder.draft_passes) + len(self.read.tree or ())
        return min(canvas.grid.end(self.read.window.stop - 1) + drafts, canvas.length)

    def forget_kv(self) -> None:
        self.pages, self.canvas.unchanged, self._cached_window = [], 0, None

    def next_span(self) -> Span:
        canvas, read, cache, shift = self.canvas, self.read, self.cache, self.config.shift
        cached = read.window == self._cached_window
        if not read.attention and self.config.attention == "full":
            return bidirectional_span(canvas, read, cache, shift, refresh=not cached)
        whole_blocks = bool(routing_block(self.config))
        # A block-causal model's cache is exact, unless the request itself asks for the dual one.
        approximates = cached and self.options.cache == "dual" and not whole_blocks
        span = sub_block_span(canvas, read, shift) if approximates else None
        return span or block_causal_span(canvas, read, cache, shift, whole_blocks)

    @property
    def trace(self) -> list[Step] | None:
        return self._recorder.steps if self._recorder else None

    @property
    def latest_step(self) -> Step | None:
        return self._recorder.latest if self._recorder else None

    @property
    def shares_prefixes(self) -> bool:
        return self.options.prefix_cache and self.cache != "none"

    def predicted(self, span: Span, read: Read | None = None) -> Ints:
        """The position that each of the span's scored rows predicts."""
        positions = (read or self.read).positions[: len(span.rows)]
        return positions + np.array([0, *span.tree.depths]) if span.tree else positions

    def advance(self, span: Span, prediction: Prediction) -> None:
        """Takes in one forward. A chunk of a long prompt has no prediction to give the decoder."""
        read = self.read
        self.forwards += 1
        self.positions_fed += span.stop - span.start
        self._keep_kv(span, read)
        if not len(span.rows):
            return
        require(
            math.isfinite(prediction.top_confidence.sum()),
            "the model's output is not finite; check its weights",
        )
        self.steps += read.role == "step"
        self.drafter_helped = False
        self._resume(prediction)
        self._record(span, read, prediction)
        self._extend_output(read)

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

    def _keep_kv(self, span: Span, read: Read) -> None:
        if read.keep_kv and read.attention != "open":
            self.canvas.unchanged, self._cached_window = span.stop, read.window if len(span.rows) else None
        else:
            self.canvas.unchanged, self._cached_window = min(span.stop, read.window.start), None

    def _resume(self, answer: Prediction | Proposal | None) -> None:
        self.guess = None
        try:
            asked = self._decoding.send(answer)
        except StopIteration:
            self.done = True
            return
        if isinstance(asked, Guess):
            self.guess = asked
            return
        if self.config.causal_context and not asked.attention:
            asked = asked._replace(attention="open")
        self.read = asked
        require(
            not asked.attention or not routing_block(self.config),
            "this model routes whole blocks to its experts, and this decoder feeds others; use another",
        )
        require(
            not asked.attention or self.cache != "features",
            "the features cache keeps to the model's own attention, and this decoder does not; use another",
        )
        grid = CAUSAL if asked.attention else self.canvas.grid
        if grid.size != self.kv_grid.size or (grid != self.kv_grid and self.config.attention == "full"):
            self.kv_grid, self.canvas.unchanged, self._cached_window = grid, 0, None

    def _record(self, span: Span, read: Read, prediction: Prediction) -> None:
        if self.options.top_logprobs:
            self._top_logprobs.note(self.predicted(span, read), prediction)
        if self._recorder:
            self._recorder.record(read._replace(positions=self.predicted(span, read)), prediction)

    def _extend_output(self, read: Read) -> None:
        canvas, output = self.canvas, self.output
        output.extend(canvas.tokens[self._output_end : canvas.final].tolist())
        self._output_end = canvas.final
        # As published, a free decoder finishes its block even after an end token, unless the model is
        # seeded. Then it ends at once, but for the one step that Nemotron takes after any seed.
        cuts_block = self.config.seeded and (read.role == "step" or not self.config.causal_context)
        self.done |= output.hit_stop_string or bool(canvas.constraint and output.finish_reason)
        self.done |= cuts_block and output.finish_reason == "stop"
        self.ended = time.perf_counter()

    def logprobs(self, start: int, stop: int) -> list[float]:
        confidence = self.canvas.confidence[self.canvas.prompt_length :][start:stop]
        return np.log(confidence.clip(min=1e-38)).tolist()

    def top_logprobs(self, start: int, stop: int) -> list[Alternatives]:
        """Each list is empty unless the request asked for some."""
        positions = range(self.canvas.prompt_length + start, self.canvas.prompt_length + stop)
        return [self._top_logprobs.at(at) if self.options.top_logprobs else [] for at in positions]

    def result(self) -> Result:
        if self.error:
            raise self.error
        output, canvas, length = self.output, self.canvas, len(self.output.token_ids)
        assert output.finish_reason, "the request has not finished"
        reply = read_reply(output, self.tools) if self.is_chat else None
        return Result(
            text=reply.text if reply else output.text,
            token_ids=output.token_ids,
            finish_reason=output.finish_reason,
            prompt_tokens=canvas.prompt_length,
            steps=self.steps,
            forwards=self.forwards,
            positions_fed=self.positions_fed,
            rollbacks=canvas.rollbacks,
            fallbacks=canvas.fallbacks,
            logprobs=self.logprobs(0, length),
            cached_tokens=self.cached_tokens,
            seconds=self.ended - self.started,
            trace=self.trace,
            draft_forwards=self.draft_forwards,
            top_logprobs=self.top_logprobs(0, length) if self.options.top_logprobs else None,
            tool_calls=reply.tool_calls if reply else [],
            reasoning=reply.reasoning if reply else None,
        )


def _seed(options: Options) -> int:
    """Without one, sampling differs each time but greedy decoding, RDD's included, does not."""
    if options.seed is not None:
        return int(options.seed) % 2**64
    return secrets.randbits(63) if options.temperature else 0


def _start_decoding(decoder: Decoder, canvas: Canvas) -> Steps:
    if canvas.constraint and not decoder.follows_constraint:
        return ConstrainedDecoding(decoder, canvas, canvas.constraint).steps()
    return decoder.decode(canvas)

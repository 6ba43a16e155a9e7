"""The public entry point."""

import gc
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import torch

from redraft import DEFAULT_MODEL
from redraft.checkpoint.checkpoint import Checkpoint, describe_checkpoint
from redraft.checkpoint.shapes import SHAPE_PREFIX, open_shape
from redraft.checkpoint.tokenizer import Messages
from redraft.checkpoint.weights import Weights
from redraft.decoding import Decoder, parse_decoder
from redraft.engine.draft import Draft, draft_of
from redraft.engine.options import Options, parse_options
from redraft.engine.request import Request, Result, check_token_ids, measure
from redraft.engine_setup import EngineSettings, build_engine
from redraft.errors import require
from redraft.models.config import Attention, Grid
from redraft.runner.packing import pack_text
from redraft.utils.devices import describe_machine, return_freed_memory
from redraft.utils.settings import build

# Raw text, token ids, or a conversation for the chat template.
Prompt = str | Sequence[int] | Messages


class LLM:
    """A model, ready to decode. Calls from any number of threads share its batch.

    `settings` are the fields of `EngineSettings`, and the methods' `options` those of `Options`.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        block_size: int | None = None,
        attention: Attention | None = None,
        grid: Grid | None = None,
        revision: str | None = None,
        **settings: Any,
    ) -> None:
        engine_settings = build(EngineSettings, settings, "setting")
        traits: dict[str, Any] = {"block_size": block_size, "attention": attention, "grid": grid}
        weights: Weights | None = None
        if str(model).startswith(SHAPE_PREFIX):
            self.checkpoint, weights = open_shape(str(model), **traits)
        else:
            self.checkpoint = describe_checkpoint(model, revision=revision, **traits)
        self.config, self.tokenizer = self.checkpoint.config, self.checkpoint.tokenizer
        self.decoder: Decoder = parse_decoder(self.checkpoint.default_decoder)
        self.engine, runner_config = build_engine(self.checkpoint, engine_settings, weights)
        self.quantize, self.max_batch = engine_settings.quantize, engine_settings.max_batch
        self.device, self.dtype = runner_config.device, runner_config.dtype
        self.tensor_parallel = engine_settings.tensor_parallel

    @property
    def machine(self) -> dict[str, str]:
        return describe_machine(self.device)

    @property
    def drafter_digest(self) -> str | None:
        return self.engine.drafter.digest if self.engine.drafter else None

    def close(self) -> None:
        """Frees the model's memory and ends any processes that hold it. Later calls are refused."""
        self.engine.close()
        gc.collect()  # the layers' hooks and closures refer to one another
        return_freed_memory()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> list[Result]:
        """One result for each prompt, in order. A bad prompt is refused before any is decoded."""
        parsed = parse_options(options)
        require(isinstance(prompts, Iterable) and not isinstance(prompts, Mapping), "give a list of prompts")
        encoded = [
            self.encode(prompt, parsed) for prompt in ([prompts] if isinstance(prompts, str) else prompts)
        ]
        results = dict(self.answer(encoded, parsed))
        return [results[index] for index in range(len(encoded))]

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> list[Result]:
        """`generate` for one conversation or a list of them, through the chat template."""
        several = isinstance(messages, list | tuple) and all(
            isinstance(each, list | tuple) for each in messages
        )
        conversations: Any = messages if several and messages else [messages]
        return self.generate(
            [self.tokenizer.encode_chat(each, limit=self.config.context) for each in conversations], **options
        )

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, None]:
        """Pieces of text that can no longer change. Joined, they are `generate`'s text."""
        request = self.request(prompt, parse_options(options))

        def pieces() -> Generator[str, None, None]:
            sent = 0
            for _ in self._follow(request):
                if piece := request.output.settled[sent:]:
                    sent += len(piece)
                    yield piece

        return pieces()

    def drafts(self, prompt: Prompt, **options: Any) -> Generator[Draft, None, None]:
        """The whole answer as it stands after each step. The last draft holds the result."""
        request = self.request(prompt, replace(parse_options(options), trace=True))

        # Another thread may advance the request several steps before this one looks.
        waiting: deque[Draft] = deque()
        request.on_step = lambda stepped: waiting.append(draft_of(stepped, self.tokenizer))

        def each_step() -> Generator[Draft, None, None]:
            for _ in self._follow(request):
                while waiting:
                    yield waiting.popleft()

        return each_step()

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """The raw [length, vocab] output under the model's own attention, as float32 on the CPU."""
        ids, config = _as_list(token_ids), self.config
        check_token_ids(ids, config)
        require(
            len(ids) <= config.context, f"{len(ids)} tokens exceed the model's context of {config.context}"
        )
        return self.engine.runner.apply(methodcaller("logits", pack_text(ids, config)))

    def reset_prefix_cache(self) -> None:
        with self.engine.lock:
            self.engine.scheduler.prefixes.clear()

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        """The prompt's token ids, once it is known that a request for it can run."""
        ids, length = encode_prompt(prompt, options, self.checkpoint)
        self.engine.scheduler.check_fits(length)
        require(
            options.cache != "features" or self.tensor_parallel == 1,
            "the features cache needs the whole model on one device; use another cache",
        )
        return ids

    def answer(self, prompts: Sequence[Sequence[int]], options: Options) -> Iterator[tuple[int, Result]]:
        """`run`, for prompts that `encode` has passed."""
        return self.run(Request(ids, options, self.checkpoint, self.decoder) for ids in prompts)

    def request(self, prompt: Prompt, options: Options) -> Request:
        return Request(self.encode(prompt, options), options, self.checkpoint, self.decoder)

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Result]]:
        """(index, result) as each finishes. Requests are drawn only as the batch has room for them."""
        queue = enumerate(requests)
        active: dict[int, Request] = {}
        try:
            while True:
                for index, request in islice(queue, self.engine.scheduler.max_batch - len(active)):
                    active[index] = request
                    self.engine.add(request)
                if not active:
                    return
                self.engine.step()
                for index in [index for index, request in active.items() if request.done]:
                    yield index, active.pop(index).result()
        finally:
            self.engine.cancel(active.values())

    def _follow(self, request: Request) -> Iterator[None]:
        """Yields after each step. If the caller stops early, the request's memory is returned."""
        try:
            self.engine.add(request)
            while True:
                if not request.done:
                    self.engine.step()
                with self.engine.lock:  # so that a step under way in another thread has ended
                    done = request.done
                if done:
                    request.result()  # raises its error, if it failed
                yield
                if done:
                    return
        finally:
            self.engine.cancel([request])


def encode_prompt(prompt: Prompt, options: Options, checkpoint: Checkpoint) -> tuple[list[int], int]:
    """Its token ids, and the length of its canvas."""
    if isinstance(prompt, str):
        ids = checkpoint.tokenizer.encode(prompt, limit=checkpoint.config.context)
    else:
        items = _as_list(prompt)
        ids = (
            checkpoint.tokenizer.encode_chat(items, limit=checkpoint.config.context)
            if items and isinstance(items[0], Mapping)
            else items
        )
    return ids, measure(ids, options, checkpoint).length


def _as_list(prompt: Any) -> list[Any]:
    items = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    require(
        isinstance(items, list | tuple | range),
        f"a prompt is text, a list of token ids or a list of messages, not {type(items).__name__}",
    )
    return list(items)

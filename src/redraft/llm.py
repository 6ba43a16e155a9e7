"""The public entry point."""

import gc
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch

from redraft import DEFAULT_MODEL
from redraft.checkpoint.checkpoint import Checkpoint, describe_checkpoint
from redraft.checkpoint.quantized_weights import open_weights
from redraft.checkpoint.shapes import SHAPE_PREFIX, open_shape
from redraft.checkpoint.tensor_weights import TensorWeights
from redraft.checkpoint.tokenizer import Messages
from redraft.checkpoint.weights import Weights
from redraft.decoding import Decoder, parse_decoder
from redraft.distributed.tensor_parallel import TensorParallelRunner
from redraft.engine.draft import Draft, draft_of
from redraft.engine.extent import check_token_ids, measure
from redraft.engine.interfaces import Executor
from redraft.engine.options import Options, parse_options
from redraft.engine.prompt import Prompt, as_list, chat_ids, constraint_of, prompt_ids
from redraft.engine.reply import ReplyReader
from redraft.engine.request import Request
from redraft.engine.result import Result
from redraft.engine_setup import EngineSettings, build_engine, describe
from redraft.errors import RedraftError, require
from redraft.models.config import Attention, Grid
from redraft.runner.packing import pack_text
from redraft.runner.saving import save_loaded
from redraft.utils.devices import describe_machine, return_freed_memory
from redraft.utils.settings import build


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
        self._traits: dict[str, Any] = {"block_size": block_size, "attention": attention, "grid": grid}
        weights: Weights | None = None
        if str(model).startswith(SHAPE_PREFIX):
            require(revision is None, f"{model} has no revisions; leave revision unset")
            engine_settings = build(EngineSettings, settings, "setting")
            self.checkpoint, weights = open_shape(str(model), **self._traits)
        else:
            self.checkpoint, engine_settings = describe(model, revision=revision, **self._traits, **settings)
        self._source = None if weights else self.checkpoint  # of the weights that it now has, if on disk
        self.config, self.tokenizer = self.checkpoint.config, self.checkpoint.tokenizer
        self.decoder: Decoder = parse_decoder(self.checkpoint.default_decoder)
        self.engine, runner_config = build_engine(self.checkpoint, engine_settings, weights)
        self.quantize, self.max_batch = engine_settings.quantize, engine_settings.max_batch
        self.calibrate = engine_settings.calibrate
        self.device, self.dtype = runner_config.device, runner_config.dtype
        self.tensor_parallel, self._runner_config = engine_settings.tensor_parallel, runner_config

    @property
    def machine(self) -> dict[str, str]:
        return describe_machine(self.device)

    @property
    def drafter_digest(self) -> str | None:
        drafter = self._runner_config.drafter or self._runner_config.draft_adapter
        return drafter.digest if drafter else None

    @property
    def adapter_digest(self) -> str | None:
        adapter = self._runner_config.adapter
        return adapter.digest if adapter else None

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
        """`n` results for each prompt, in order. A bad prompt is refused before any is decoded."""
        parsed = parse_options(options)
        require(isinstance(prompts, Iterable) and not isinstance(prompts, Mapping), "give a list of prompts")
        return self._answer_all([prompts] if isinstance(prompts, str) else prompts, parsed)

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> list[Result]:
        """`generate` for one conversation or a list of them, through the chat template."""
        parsed = parse_options(options)
        several = isinstance(messages, list | tuple) and all(
            isinstance(each, list | tuple) for each in messages
        )
        conversations = messages if several and messages else [messages]
        return self._answer_all((chat_ids(each, parsed, self.checkpoint) for each in conversations), parsed)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, None]:
        """Pieces of text that can no longer change. Joined, they are `generate`'s text."""
        request = self.request(prompt, parse_options(options))
        reply = ReplyReader(request.output, request.tools) if request.is_chat else None

        def pieces() -> Generator[str, None, None]:
            sent = 0
            for _ in self._follow(request):
                with self.engine.lock:
                    piece = reply.read().text if reply else request.output.settled[sent:]
                if piece:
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
        ids, config = as_list(token_ids), self.config
        check_token_ids(ids, config)
        require(
            len(ids) <= config.context, f"{len(ids)} tokens exceed the model's context of {config.context}"
        )
        return self.engine.runner.apply(methodcaller("logits", pack_text(ids, config)))

    def update_weights(
        self, source: str | Path | Mapping[str, torch.Tensor], revision: str | None = None
    ) -> None:
        """Takes a checkpoint of the same architecture, or all of its tensors by their published names.

        The old weights stay until the new ones are whole. Running requests go on under the new ones.
        An adapter applies to them as it did to the old.
        """
        weights: Weights
        if isinstance(source, Mapping):
            require(revision is None, "only a hub id has revisions; leave revision unset")
            checkpoint, weights = None, TensorWeights(source)
        else:
            checkpoint = self._like_this_one(source, revision)
            weights = open_weights(checkpoint, self.device)

        def replace_in(runner: Executor) -> None:
            if isinstance(runner, TensorParallelRunner):
                runner.replace_weights(weights)
            else:
                runner.apply(methodcaller("replace_model", self._runner_config.load_model(weights)))

        self.engine.replace_model(replace_in)
        self._source, self._runner_config = checkpoint, replace(self._runner_config, calibrated=None)

    def save(self, folder: str | Path) -> None:
        """Writes this quantised model to a new folder, from which it loads quickly and answers the same."""
        if not self._source:
            raise RedraftError("these weights came from no checkpoint; write them as one, and quantise that")
        save_loaded(Path(folder).expanduser(), self._source, self._runner_config)

    def _like_this_one(self, model: str | Path, revision: str | None) -> Checkpoint:
        require(isinstance(model, str | Path), "give a checkpoint, or a mapping from names to tensors")
        checkpoint = describe_checkpoint(model, revision=revision, **self._traits)
        decoding = {name: getattr(self.config, name) for name in self._traits}
        require(
            replace(checkpoint.config, **decoding, tied=self.config.tied) == self.config
            and checkpoint.stored_as.name == self.checkpoint.stored_as.name,
            f"{checkpoint.name} has another architecture or weight format; load it as a new LLM",
        )
        return checkpoint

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

    def _answer_all(self, prompts: Iterable[Prompt], options: Options) -> list[Result]:
        encoded = [self.encode(prompt, options) for prompt in prompts]
        samples = [options.sample(index) for index in range(options.n)]
        results = dict(
            self.run(Request(ids, each, self.checkpoint, self.decoder) for ids in encoded for each in samples)
        )
        return [results[index] for index in range(len(results))]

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
    """Its token ids, and the length of its canvas. Its constraint is compiled, or refused, here."""
    ids = prompt_ids(prompt, options, checkpoint)
    length = measure(ids, options, checkpoint).length
    constraint_of(ids, options, checkpoint)
    return ids, length

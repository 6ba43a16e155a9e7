"""Spreads a job over a Ray cluster, with one engine on each GPU."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from redraft import DEFAULT_MODEL
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.decoding import parse_decoder
from redraft.engine.options import Options
from redraft.engine.request import Request, Result
from redraft.errors import RedraftError, needs_extra, one_line, require
from redraft.llm import LLM, Prompt, encode_prompt

with needs_extra("cluster"):
    import ray

TURN_SECONDS = 0.5
Numbered = list[tuple[int, Sequence[int]]]


class Worker:
    """Keeps its batch running from one turn to the next."""

    def load(self, settings: dict[str, Any]) -> tuple[Any, ...]:
        self.llm = llm = LLM(**settings)
        self.active: dict[int, Request] = {}
        return llm.dtype, llm.device, llm.max_batch, llm.machine, llm.drafter_digest, llm.adapter_digest

    def reset_prefix_cache(self) -> None:
        self.llm.reset_prefix_cache()

    def turn(self, prompts: Numbered, options: Options) -> list[tuple[int, Result]]:
        for index, prompt in prompts:
            self.active[index] = self.llm.request(prompt, options)
            self.llm.engine.add(self.active[index])
        deadline = time.monotonic() + TURN_SECONDS
        while not all(each.done for each in self.active.values()) and time.monotonic() < deadline:
            self.llm.engine.step()
        done = [index for index, request in self.active.items() if request.done]
        return [(index, self.active.pop(index).result()) for index in done]


class Cluster:
    """Stands in for an `LLM` in a `BatchJob`. It joins the running cluster, or the one at RAY_ADDRESS."""

    def __init__(self, workers: int | None = None, model: str = DEFAULT_MODEL, **settings: Any) -> None:
        traits: dict[str, Any] = {
            key: settings.get(key) for key in ("block_size", "attention", "grid", "revision")
        }
        self.checkpoint = open_checkpoint(model, **traits)
        self.config, self.quantize = self.checkpoint.config, settings.get("quantize")
        self.calibrate = settings.get("calibrate")
        self.decoder = parse_decoder(self.checkpoint.default_decoder)
        try:
            ray.init("auto", ignore_reinit_error=True, logging_level="ERROR", log_to_driver=False)
        except ConnectionError:
            raise RedraftError("no Ray cluster answers; run `ray start --head`, or set RAY_ADDRESS") from None

        resources = ray.cluster_resources()
        on_gpus = resources.get("GPU", 0) >= 1 and settings.get("device") != "cpu"
        ranks = max(settings.get("tensor_parallel", 1), 1)
        available = int(resources["GPU"] // ranks if on_gpus else resources.get("CPU", 0))
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        count = workers or (available if on_gpus else sum(map(bool, nodes)))
        require(0 < count <= available, f"the cluster has room for {available} workers; ask for no more")
        cores = max(min(available // count, *filter(None, nodes)), 1)
        remote = ray.remote(**{"num_gpus": ranks} if on_gpus else {"num_cpus": cores})(Worker)
        self.workers = [remote.remote() for _ in range(count)]
        # A worker has a working directory of its own.
        settings["model"] = (
            str(self.checkpoint.folder.resolve()) if Path(model).expanduser().is_dir() else model
        )
        for key in ("drafter", "adapter"):
            if (name := settings.get(key)) and Path(name).expanduser().is_dir():
                settings[key] = str(Path(name).expanduser().resolve())
        loading = [worker.load.remote(settings) for worker in self.workers]
        self.dtype, self.device, self.max_batch, self.machine, self.drafter_digest, self.adapter_digest = (
            _get(loading)[0]
        )

    def reset_prefix_cache(self) -> None:
        _get([worker.reset_prefix_cache.remote() for worker in self.workers])

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        return encode_prompt(prompt, options, self.checkpoint)[0]

    def answer(self, prompts: Sequence[Sequence[int]], options: Options) -> Iterator[tuple[int, Result]]:
        queue, held = enumerate(prompts), [0] * len(self.workers)
        turns: dict[Any, int] = {}

        def top_up(number: int) -> None:
            fresh = list(islice(queue, min(2 * self.max_batch, len(prompts) // len(held) + 1) - held[number]))
            held[number] += len(fresh)
            if held[number]:
                turns[self.workers[number].turn.remote(fresh, options)] = number

        for number in range(len(held)):
            top_up(number)
        while turns:
            [turn], _ = ray.wait(list(turns))
            number, finished = turns.pop(turn), _get(turn)
            held[number] -= len(finished)
            top_up(number)
            yield from finished


def _get(pending: Any) -> Any:
    try:
        return ray.get(pending)
    except RedraftError as error:
        raise RedraftError(str(getattr(error, "cause", error))) from None
    except ray.exceptions.RayError as error:
        raise RedraftError(f"a Ray worker failed ({one_line(error)}); rerun to resume") from None

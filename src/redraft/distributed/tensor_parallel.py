"""Runs each step on several processes, which hold a shard of the model each.

This process only schedules. It takes no part in their collectives, so it can always notice that one has
died, and end the others, which would wait for it forever.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, TypeVar

import torch

from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import Weights
from redraft.decoding.canvas import Floats, Ints
from redraft.decoding.decoder import Prediction
from redraft.decoding.spans import Span
from redraft.engine.request import Request
from redraft.errors import EngineLost, KVLost, RedraftError, one_line, require
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import PackedStep, pack_requests, unpack
from redraft.runner.runner_config import RunnerConfig
from redraft.runner.self_conditioning import ConditionedRequests

T = TypeVar("T")


class Rank(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


class TensorParallelRunner:
    def __init__(self, runner_config: RunnerConfig, weights: Weights, count: int) -> None:
        self.device, devices = runner_config.device, _devices(runner_config.device, count)
        self._lost: str | None = None
        self._conditioned = ConditionedRequests()
        # One thread does all the talking, so that Ctrl-C cannot leave an order half sent.
        self._courier = ThreadPoolExecutor(1, "ranks")
        self._start_ranks(runner_config, weights, devices)
        name, self.kv_tokens = self.apply(attrgetter("name", "kv_tokens"))
        self.name = f"{name}, on {count} ranks"
        self._same_again = replace(runner_config, kv_tokens=self.kv_tokens), weights, devices

    def _start_ranks(
        self, runner_config: RunnerConfig, weights: Weights, devices: list[torch.device]
    ) -> None:
        self.ranks: list[Rank] = []
        meeting, count = tempfile.TemporaryDirectory(prefix="redraft-"), len(devices)
        self._end_ranks = weakref.finalize(self, _end, self.ranks, meeting)
        try:
            self.ranks.extend(_start(count, meeting.name) for _ in devices)
            self._shards = [
                replace(runner_config, device=each, shard=Shard(n, count)) for n, each in enumerate(devices)
            ]
            self._exchange([pickle.dumps((shard, weights)) for shard in self._shards])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._end_ranks()

    def predict(self, batch: Sequence[tuple[Request, Span]]) -> list[Prediction]:
        step = pack_requests(batch, self._conditioned.plan(batch))
        return list(unpack(self._courier.submit(self._step, step).result(), step.spans))

    def copy_slots(self, sources: Ints, targets: Ints) -> None:
        self.apply(methodcaller("copy_slots", sources, targets))

    def apply(self, function: Callable[[ModelRunner], T]) -> T:
        """Calls it on every rank's runner, and returns what the first rank's gave."""
        return self._courier.submit(self._exchange, [pickle.dumps(function)] * len(self.ranks)).result()

    def replace_weights(self, weights: Weights) -> None:
        sent = pickle.dumps(weights)
        orders = [pickle.dumps(partial(_replace_weights, shard, sent)) for shard in self._shards]
        if refusal := self._courier.submit(self._exchange, orders).result():
            raise RedraftError(refusal)
        runner_config, _, devices = self._same_again
        self._same_again = runner_config, pickle.loads(sent), devices  # a copy, which training cannot change

    def _step(self, step: PackedStep) -> Floats:
        """A rank that runs out of memory leaves the others waiting for it, so all are started again."""
        try:
            return self._exchange([pickle.dumps(partial(_reduced, step))] * len(self.ranks))
        except EngineLost as error:
            if not isinstance(error.__cause__, MemoryError):
                raise
        self._lost = None
        self._start_ranks(*self._same_again)
        raise KVLost("a rank ran out of memory; shorten the prompt, or lower kv_tokens")

    def _exchange(self, orders: list[bytes]) -> Any:
        if self._lost:
            raise EngineLost(self._lost)
        numbers = {rank.connection: number for number, rank in enumerate(self.ranks)}
        replies: dict[int, Any] = {}
        number = 0
        try:
            for number, order in enumerate(orders):
                self.ranks[number].connection.send_bytes(order)
            while len(replies) < len(orders):
                for connection in wait(numbers):
                    number = numbers[connection]  # type: ignore[index]
                    replies[number] = self.ranks[number].connection.recv()
                    if isinstance(replies[number], Exception):
                        raise replies[number]
        except Exception as error:
            self._lost = self._cause(number, error)
            self.close()
            raise EngineLost(self._lost) from error
        return replies[0]

    def _cause(self, number: int, error: Exception) -> str:
        """A death comes first, since it makes the others' collectives fail."""
        if isinstance(error, RedraftError):
            return str(error)
        for index, (process, _) in enumerate(self.ranks):
            try:
                status = process.wait(0.2)
            except subprocess.TimeoutExpired:
                continue
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return f"rank {index} died ({how}), perhaps for lack of memory; start again, with quantize if so"
        return f"rank {number} failed ({one_line(error)}); start again"


def _reduced(step: PackedStep, runner: ModelRunner) -> Floats:
    return runner.run(step)[0]


def _replace_weights(shard: RunnerConfig, sent: bytes, runner: ModelRunner) -> str | None:
    """Every rank refuses the same weights. The refusal is returned, since an error would end the ranks."""
    try:
        runner.replace_model(shard.load_model(pickle.loads(sent)))
    except RedraftError as refusal:
        return str(refusal)
    return None


def _devices(first: torch.device, count: int) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * count
    require(first.type == "cuda", f"tensor_parallel needs CUDA devices or the CPU, not {first}")
    indices = range(first.index or 0, torch.cuda.device_count())
    require(
        count <= len(indices),
        f"tensor_parallel={count} needs that many GPUs, and from {first} on there are {len(indices)}",
    )
    return [torch.device("cuda", index) for index in indices[:count]]


def _start(count: int, meeting: str) -> Rank:
    ours, theirs = Pipe()
    loopback = socket.if_indextoname(1)  # the collectives' sockets have no authentication
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "redraft.distributed.worker", str(theirs.fileno()), meeting],
            env=environment,
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # out of Ctrl-C's reach
        )
    return Rank(process, ours)


def _end(ranks: list[Rank], meeting: tempfile.TemporaryDirectory[str]) -> None:
    for process, connection in ranks:
        with process, connection:
            process.kill()
    meeting.cleanup()

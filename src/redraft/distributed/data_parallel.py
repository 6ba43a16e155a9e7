"""Starts copies of a model, each in a process of its own, with its own GPUs or its share of the cores."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from redraft.errors import RedraftError, require
from redraft.utils.devices import pick_device

# Given its device and a connection, on which it sends a greeting once loaded, and None once it is ready.
Main = Callable[[str, Connection], None]


class Replica:
    def __init__(self, number: int, main: Main, device: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
        self.number = number
        self.greeting: Any = None
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_run, args=(main, device, threads, theirs))
        with theirs:
            self.process.start()
        atexit.register(self.close)  # or multiprocessing would wait for it

    def wait_until_ready(self) -> None:
        self.greeting = self._receive()
        self._receive()

    def cause_of_death(self) -> str:
        self.process.join(5)
        status = self.process.exitcode or 0
        how = f"died ({signal.strsignal(-status)}), perhaps for lack of memory" if status < 0 else "failed"
        return f"replica {self.number} {how}; start again"

    def close(self) -> None:
        self.process.kill()
        self.process.join()

    def _receive(self) -> Any:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise RedraftError(self.cause_of_death()) from None
        if isinstance(message, Exception):
            raise message
        return message


def start_replicas(main: Main, count: int, first_device: str | None, gpus_each: int) -> list[Replica]:
    devices, threads = (
        replica_devices(count, first_device, gpus_each),
        max(torch.get_num_threads() // count, 1),
    )
    replicas: list[Replica] = []
    try:
        replicas.extend(Replica(number, main, device, threads) for number, device in enumerate(devices))
        for replica in replicas:
            replica.wait_until_ready()
    except BaseException:
        for replica in replicas:
            replica.close()
        raise
    return replicas


def replica_devices(count: int, first_device: str | None, gpus_each: int) -> list[str]:
    """The first device of each."""
    first = pick_device(first_device)
    if first.type != "cuda":
        return [str(first)] * count
    indices = range(first.index or 0, torch.cuda.device_count())
    needed = count * gpus_each
    require(
        needed <= len(indices),
        f"--data-parallel {count} needs {needed} GPUs, and from {first} on there are {len(indices)}",
    )
    return [f"cuda:{indices[number * gpus_each]}" for number in range(count)]


def _run(main: Main, device: str, threads: int, connection: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the server gets them too, and finishes its answers first
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    try:
        main(device, connection)
    except (RedraftError, OSError) as error:
        connection.send(error)


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)

"""The process that holds one shard of a model, and does as its `ParallelRunner` says."""

import os
import pickle
import shutil
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from redraft.devices import least_over_ranks
from redraft.engine.loading import Blueprint
from redraft.engine.runner import Runner
from redraft.errors import RedraftError, one_line
from redraft.models.weights import Weights


def serve(connection: Connection, meeting: Path) -> None:
    blueprint, weights = connection.recv()
    runner = load(blueprint, weights, meeting)
    connection.send(None)
    while True:
        reply = connection.recv()(runner)
        # By value: `send` would put a tensor in shared memory.
        connection.send_bytes(pickle.dumps(None if blueprint.shard.rank else reply))


def load(blueprint: Blueprint, weights: Weights, meeting: Path) -> Runner:
    device, shard = blueprint.device, blueprint.shard
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(meeting / "store"), shard.ranks)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=shard.rank, world_size=shard.ranks)

    # Each tries the fast path on its own shard. It pads steps, so all must take it or none.
    runner = blueprint.load(weights, least_over_ranks(blueprint.pool_size(), device))
    if device.type == "cuda" and not least_over_ranks(type(runner) is not Runner, device):
        runner = Runner(runner.model, runner.pool)
    runner.sum_shards_with(_sum_over_ranks)
    return runner


def _sum_over_ranks(part: Tensor) -> Tensor:
    part = part.float().contiguous()
    dist.all_reduce(part)
    return part


def _as_sent(error: Exception) -> Exception:
    if isinstance(error, RedraftError):
        return error
    # torch has no class for a failed allocation on the CPU.
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
    return (MemoryError if exhausted else RuntimeError)(one_line(error))


def _leave_with_parent(meeting: Path) -> None:
    """Its end of stdin closes however it dies, even while this process waits in a collective."""
    os.read(0, 1)
    shutil.rmtree(meeting, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    parent, folder = Connection(int(sys.argv[1])), Path(sys.argv[2])
    threading.Thread(target=_leave_with_parent, args=[folder], daemon=True).start()
    try:
        serve(parent, folder)
    except Exception as error:
        parent.send(_as_sent(error))
    finally:
        _leave_with_parent(folder)

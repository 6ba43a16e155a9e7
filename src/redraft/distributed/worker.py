"""The process that holds one shard of a model, and does as its `TensorParallelRunner` says."""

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

from redraft.checkpoint.weights import Weights
from redraft.errors import RedraftError, one_line
from redraft.runner.model_runner import ModelRunner
from redraft.runner.runner_config import RunnerConfig
from redraft.utils.devices import least_over_ranks


def serve(connection: Connection, meeting: Path) -> None:
    runner_config, weights = connection.recv()
    runner = load(runner_config, weights, meeting)
    connection.send(None)
    while True:
        reply = connection.recv()(runner)
        # By value: `send` would put a tensor in shared memory.
        connection.send_bytes(pickle.dumps(None if runner_config.shard.rank else reply))


def load(runner_config: RunnerConfig, weights: Weights, meeting: Path) -> ModelRunner:
    device, shard = runner_config.device, runner_config.shard
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(meeting / "store"), shard.ranks)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=shard.rank, world_size=shard.ranks)

    # Each tries the fast path on its own shard. It pads steps, so all must take it or none.
    runner = runner_config.load(weights, least_over_ranks(runner_config.pool_size(weights), device))
    if device.type == "cuda" and not least_over_ranks(type(runner) is not ModelRunner, device):
        runner = ModelRunner(runner.model, runner.pool)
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

"""The processes that share a run: one, unless torchrun or `accelerate launch` started more."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from redraft.errors import RedraftError, needs_extra, one_line
from redraft.utils.devices import least_over_ranks, pick_device

PATIENCE = timedelta(hours=2)  # the others wait while the first saves and validates


class ParallelContext:
    def __init__(self, device: str | None) -> None:
        self.device, self.rank, self.size = pick_device(device), 0, int(os.environ.get("WORLD_SIZE", 1))
        if self.size > 1:
            with needs_extra("train"):
                from accelerate import PartialState

            try:
                state = PartialState(cpu=self.device.type == "cpu", timeout=PATIENCE)
            except NotImplementedError as error:  # GeForce cards need settings, which its message names
                raise RedraftError(one_line(error)) from None
            self.rank = state.process_index
            self.device = self.device if self.device.type == "cpu" else state.device
            self.mesh = init_device_mesh(self.device.type, (self.size,))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def destroy(self) -> None:
        if self.size > 1:
            # Gloo's threads let go of a tensor after its collective has returned. One that does so while
            # Python exits aborts the process, so the last collective is one that has none.
            dist.barrier()
            dist.destroy_process_group()

    def shard(self, module: nn.Module, in_bfloat16: bool = False) -> None:
        """FSDP2: each process keeps a slice of the weights, and gathers the rest while it uses them.

        `in_bfloat16` halves what is gathered. The slices and the gradients' sum stay float32.
        """
        if self.size > 1:
            policy = MixedPrecisionPolicy(
                param_dtype=torch.bfloat16 if in_bfloat16 else None,
                reduce_dtype=torch.float32,
                cast_forward_inputs=False,  # the residual stream is float32 in every precision
            )
            fully_shard(module, mesh=self.mesh, mp_policy=policy)

    def total(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def least(self, value: int) -> int:
        return least_over_ranks(value, self.device) if self.size > 1 else value

    def any(self, holds: bool) -> bool:
        return not self.least(int(not holds))

    def collect(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A whole copy on the leader's host. Every process must call this; the others get nothing."""
        tensor = whole(tensor.detach())
        return tensor.to("cpu", dtype, copy=True) if self.leads else torch.empty(0)

    @contextmanager
    def leader_only(self) -> Iterator[bool]:
        """Yields whether to do the work. The others wait for it, and fail if it does."""
        succeeded = False
        try:
            yield self.leads
            succeeded = True
        finally:
            if not self.least(int(succeeded)) and succeeded:
                raise RedraftError("the first process failed; see its message")


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """The part of a whole `tensor` that goes with this process's part of `parameter`."""
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)

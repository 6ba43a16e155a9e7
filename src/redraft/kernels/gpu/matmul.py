"""Matrix products that cuBLAS does not offer: for a few positions, quantised, or grouped by expert."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import (
    is_like_hopper,
    launch_options,
    prefetch,
    wait_for_previous_kernel,
)
from redraft.kernels.gpu.inputs import Form, Input, activate, hadamard_rotate
from redraft.kernels.gpu.product import Operands, product
from redraft.kernels.gpu.routing import Routes
from redraft.kernels.gpu.tiling import Tiling, Work, grouped_tiling, linear_tiling
from redraft.kernels.quantization import KernelWeight

PREFETCH_BYTES = 2**24  # of one matrix, which is a third of Hopper's L2 cache


class Product(NamedTuple):
    """`F.linear` on the dequantised weights, then `reference.glu` if there is an `activation`."""

    x: Input
    weight: KernelWeight
    form: Form  # of the result. Only `grouped` rotates it, and only a gated one. It never has 8 bits
    bias: Tensor | None = None
    activation: str | None = None
    column_orders: Tensor | None = (
        None  # each expert's, if they multiply x's columns in an order of their own
    )

    @property
    def weight_rows(self) -> int:
        return self.weight[0].shape[-2]

    @property
    def groups(self) -> int:
        """Of a row's columns, or 0 if it has no more than one scale."""
        codes, scales, _ = self.weight
        return scales.shape[-1] if scales is not None and scales.ndim == codes.ndim else 0

    @property
    def work(self) -> Work:
        x_bits, codes = 8 * self.x.data.dtype.itemsize, self.weight[0]
        weight_bits = 4 if codes.dtype == torch.uint8 else 8 * codes.dtype.itemsize
        return Work(weight_bits, self.groups > 0, x_bits, self.form.rotated, is_like_hopper(codes.device))

    def for_kernel(self, rows: int) -> "_Job":
        codes, x_width = self.weight[0], self.x.data.shape[1]
        columns = x_width if self.column_orders is None else self.column_orders.shape[-1]
        group = self.groups and columns // self.groups
        width = self.weight_rows // (2 if self.activation else 1)
        operands = Operands(
            self.x, *self.weight, self.column_orders, *map(tl.constexpr, (x_width, columns, group))
        )
        out = self.form.empty(rows, width, codes.device)
        constants = width, out.data.shape[1], self.activation is not None, self.activation
        return _Job(operands, self.bias, out, *map(tl.constexpr, constants))


class _Job(NamedTuple):
    operands: Operands
    bias: Tensor | None
    out: Input
    width: tl.constexpr
    padded_width: tl.constexpr
    gated: tl.constexpr
    activation: tl.constexpr


@triton.jit
def _tile(job, index, BLOCK_N: tl.constexpr):
    """A tile's rows of the weights and columns of the output. Gate and up rows alternate."""
    lanes = index * BLOCK_N + tl.arange(0, BLOCK_N)
    if job.gated:
        w_rows = lanes % 2 * job.width + lanes // 2 % job.width
        return w_rows.to(tl.int64), index * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    else:
        return (lanes % job.width).to(tl.int64), lanes


@triton.jit
def _finish(job, total, out_rows, live, columns):
    if job.gated:
        gate, up = tl.split(tl.reshape(total, [total.shape[0], total.shape[1] // 2, 2]))
        total = activate(gate, job.activation) * up
    if job.out.rotated:
        total = hadamard_rotate(tl.where((columns < job.width)[None, :], total, 0))
    at = out_rows[:, None] * job.padded_width + columns[None, :]
    tl.store(job.out.data + at, total, live[:, None] & (columns < job.padded_width)[None, :])


@triton.jit
def _dense_tile(
    job, rows, row_tile, tile, split, SPLITS: tl.constexpr, PREFETCH: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    share: tl.constexpr = job.operands.columns // SPLITS
    x_rows = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    w_rows, columns = _tile(job, tile, BLOCK_N)
    live, codes = x_rows < rows, job.operands.codes
    if PREFETCH:
        in_a_code: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
        prefetch(codes + (w_rows * job.operands.columns + split * share) // in_a_code, PREFETCH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    total = tl.trans(product(job.operands, 0, x_rows, live, w_rows, split * share, share, BLOCK_K))
    if job.bias is not None:
        total += tl.load(job.bias + w_rows).to(tl.float32)[None, :] / SPLITS
    _finish(job, total, x_rows * SPLITS + split, live, columns)


@triton.jit(do_not_specialize=["rows"])
def _linear(
    job, rows, SPLITS: tl.constexpr, PREFETCH: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    _dense_tile(
        job, rows, tl.program_id(0), tl.program_id(1), tl.program_id(2), SPLITS, PREFETCH,
        BLOCK_N, BLOCK_M, BLOCK_K, DEPENDENT_LAUNCH,
    )  # fmt: skip


def linear(task: Product, in_parts: bool = False) -> Tensor:
    """`in_parts` gives [rows, parts, width] for the caller to sum, which shares a small product out wider."""
    codes, (rows, inner) = task.weight[0], task.x.data.shape
    tiling = linear_tiling(rows, len(codes), in_parts, task.work)
    shares, spare = divmod(inner, 2 * tiling.block_k)  # less would leave nothing to overlap with loading
    splits = 1 if spare else math.gcd(tiling.splits, shares)
    job = task.for_kernel(rows * splits)
    _linear[triton.cdiv(rows, tiling.block_m), triton.cdiv(len(codes), tiling.block_n), splits](
        job, rows, splits, _prefetched(codes, splits), **_launch(tiling, codes.device)
    )
    return job.out.data.unflatten(0, (rows, splits)) if in_parts else job.out.data


@triton.jit(do_not_specialize=["positions", "shared_programs"])
def _grouped(
    job, shared, counts, pairs, pair_weights, positions, shared_programs,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, TILES: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    SHARED_BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """The first programs take the shared expert. The rest take items of work: BLOCK_M pairs of one expert.

    Each finds its item in the list of all, sorted by expert, from the running sum of the experts' counts. So
    an expert without pairs gets no program, a busy one gets several, and no launch is spent on the list.
    """
    program = tl.program_id(0) - shared_programs
    if shared is not None:  # noqa: SIM102 (this one is decided while compiling)
        if program < 0:
            row_tiles = tl.cdiv(positions, BLOCK_M)
            _dense_tile(
                shared, positions, tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles, 0, 1, 0,
                BLOCK_N, BLOCK_M, SHARED_BLOCK_K, DEPENDENT_LAUNCH,
            )  # fmt: skip
            return
    w_rows, columns = _tile(job, program % TILES, BLOCK_N)
    experts = tl.arange(0, BLOCK_EXPERTS)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    items = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_M)
    ends = tl.cumsum(items, 0)
    for item in range(program // TILES, tl.sum(items), (tl.num_programs(0) - shared_programs) // TILES):
        expert, earlier_items = tl.sum((ends <= item).to(tl.int32)), tl.max(tl.where(ends <= item, ends, 0))
        places = (item - earlier_items) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = places < tl.load(counts + expert)
        mine = tl.load(pairs + expert * positions + places, live, 0).to(tl.int64)
        own_rows = w_rows + expert * (2 * job.width if job.gated else job.width)
        x_rows = mine // TOP_K if job.gated else mine
        total = tl.trans(
            product(job.operands, expert, x_rows, live, own_rows, 0, job.operands.columns, BLOCK_K)
        )
        if not job.gated:
            total *= tl.load(pair_weights + mine, live, 0)[:, None]
        _finish(job, total, mine, live, columns)


def grouped(routes: Routes, task: Product, shared: Product | None = None) -> list[Tensor]:
    """Half of `reference.mix_experts`, and in the same launch a dense product of all the positions.

    A gated product gives each pair's activations. The other takes those, and gives its weighted output.
    """
    experts, (positions, top_k) = len(routes.counts), routes.weights.shape
    pairs, work = positions * top_k, task.work
    tiled_for = work._replace(rotates=work.rotates or bool(shared and shared.form.rotated))
    tiling = grouped_tiling(pairs / routes.experts, task.activation is not None, tiled_for)
    job, tiles = task.for_kernel(pairs), triton.cdiv(task.weight_rows, tiling.block_n)
    if experts < routes.experts and not task.activation:
        job.out.data.zero_()  # for the pairs of other shards
    shared_job, shared_programs, shared_block_k = None, 0, tiling.block_k
    if shared:
        shared_job, shared_block_k = shared.for_kernel(positions), tiling.block_k_beside(work, shared.work)
        shared_programs = triton.cdiv(positions, tiling.block_m) * triton.cdiv(
            shared.weight_rows, tiling.block_n
        )
    items = _expected_items(pairs, experts, tiling.block_m)
    _grouped[(shared_programs + items * tiles,)](
        job, shared_job, routes.counts, routes.pairs, routes.weights, positions, shared_programs,
        experts, top_k, tiles, triton.next_power_of_2(experts), shared_block_k,
        **_launch(tiling, routes.counts.device),
    )  # fmt: skip
    return [job.out.data, shared_job.out.data] if shared_job else [job.out.data]


def _expected_items(pairs: int, experts: int, block_m: int) -> int:
    """A graph fixes this number. Neighbours tend to choose alike; if not, programs take a second item."""
    return min(triton.cdiv(pairs, 2), experts + pairs // block_m)


def _prefetched(codes: Tensor, splits: int) -> int:
    """Bytes of each row, as a power of two of whole cache lines."""
    lines = min(PREFETCH_BYTES // codes.shape[0], codes.shape[1] * codes.dtype.itemsize) // splits // 128
    return 64 << lines.bit_length() if lines and is_like_hopper(codes.device) else 0


def _launch(tiling: Tiling, device: torch.device) -> dict[str, int]:
    blocks = {"BLOCK_N": tiling.block_n, "BLOCK_M": tiling.block_m, "BLOCK_K": tiling.block_k}
    return blocks | {"num_warps": tiling.warps, "num_stages": tiling.stages} | launch_options(device)

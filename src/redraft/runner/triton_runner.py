"""The GPU fast path: the plain model's weights, run through Triton kernels as one CUDA graph a bucket."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Floats, Ints
from redraft.kernels.gpu import attention, reduce
from redraft.kernels.sampling import Sampling
from redraft.models.transformer import Transformer
from redraft.runner.buckets import Bucket, StepBuffers, bucket_of, serving_buckets, smallest_holding
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import PackedStep, tiles_of
from redraft.runner.triton_ops import TritonOps

LARGEST_GRAPH = 2048  # positions; beyond, launches are a small share of the step


class TritonRunner(ModelRunner):
    name = "Triton and CUDA graphs"
    logits_at_once = 2**26

    def __init__(self, model: Transformer, pool: KVPool, graphs: bool = True) -> None:
        super().__init__(model, pool)
        self.dtype = pool.dtype
        self.graph_memory = torch.cuda.graph_pool_handle() if graphs and self.device.type == "cuda" else None
        self._tile_size = attention.tile_positions_for(model.config.layer_specs)
        self.page_table = torch.empty(2**20, dtype=torch.int32, device=self.device)
        self._pages_sent: Ints = np.zeros(0, np.int64)
        self._serving = 0  # the most positions in a step, once graphs have been captured for all
        self._buckets: dict[Bucket, StepBuffers] = {}
        self._launches: dict[StepBuffers, Callable[[], object]] = {}

    def sum_shards_with(self, total: Callable[[Tensor], Tensor]) -> None:
        super().sum_shards_with(total)
        self._forget_graphs()

    def replace_model(self, model: Transformer) -> None:
        self._forget_graphs()  # which hold the old weights' addresses
        super().replace_model(model)
        if self._serving:
            self.prepare_to_serve(self._serving)

    def _forget_graphs(self) -> None:
        self._launches.clear()
        self._buckets.clear()
        self.graph_memory = self.graph_memory and torch.cuda.graph_pool_handle()

    @torch.inference_mode()
    def run(self, step: PackedStep) -> tuple[Floats, Tensor]:
        with self.on_device():
            buffers = self.stage(step)
            if buffers not in self._launches and not self._serving:
                self._launches[buffers] = self._capture(buffers)
            self._launches.get(buffers, partial(self._launch, buffers))()
            reduced, hidden = buffers.read(len(step.rows)), buffers.hidden[: len(step.rows)]
            return self._with_edits(reduced, hidden, step) if step.edits else reduced, hidden

    def _with_edits(self, reduced: Floats, hidden: Tensor, step: PackedStep) -> Floats:
        """Edited rows are reduced again, outside the graph, so that the others pay nothing."""
        assert step.edits
        rows = list(step.edits)
        sampling = None if step.sampling is None else step.sampling[:, rows]
        again = self.reduce(hidden[rows].float(), sampling, True, dict(enumerate(step.edits.values())))
        reduced = np.pad(reduced, ((0, len(again) - len(reduced)), (0, 0)))
        reduced[:, rows] = again
        return reduced

    def on_device(self) -> AbstractContextManager[None]:
        """Triton launches on the current GPU, wherever its arguments lie."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def stage(self, step: PackedStep) -> StepBuffers:
        self._send_page_table(np.concatenate(step.pages))
        tiles = tiles_of(step.spans, step.pages, self._tile_size)[:, :3]
        bucket = bucket_of(step, tiles)
        if self._serving and bucket not in self._buckets:
            bucket = smallest_holding(bucket, self._buckets) or bucket
        buffers = self._buffers(bucket)
        buffers.load(step, tiles, self.model.config.has_windows)
        return buffers

    def _buffers(self, bucket: Bucket) -> StepBuffers:
        if bucket not in self._buckets:
            self._buckets[bucket] = StepBuffers(
                bucket, self.device, self.model.config.hidden_size, self.dtype
            )
        return self._buckets[bucket]

    @torch.inference_mode()
    def prepare_to_serve(self, most_positions: int) -> None:
        """Captures a graph for each size of step, on padding alone. From then on none is captured, since that
        stalls every client: a step takes the smallest graph that holds it."""
        with self.on_device():
            for bucket in serving_buckets(min(most_positions, LARGEST_GRAPH), self._tile_size):
                buffers = self._buffers(bucket)
                buffers.clear()
                self._launches[buffers] = self._capture(buffers)
        self._serving = most_positions

    def close(self) -> None:
        self._forget_graphs()
        super().close()

    def _send_page_table(self, pages: Ints) -> None:
        """Outside the graphs, since its length follows the contexts' and not the step's."""
        if len(pages) > len(self.page_table):
            self.page_table = self.page_table.new_empty(2 * len(pages))
            self._forget_graphs()
        elif np.array_equal(pages, self._pages_sent):
            return
        self.page_table[: len(pages)] = torch.from_numpy(pages.astype(np.int32))
        self._pages_sent = pages

    def _launch(self, buffers: StepBuffers) -> None:
        buffers.send()
        buffers.hidden.copy_(self.forward(buffers))
        buffers.fetch()

    def _capture(self, buffers: StepBuffers) -> Callable[[], object]:
        """Running a step twice is harmless: it writes the same keys and values again."""
        launch = partial(self._launch, buffers)
        if self.graph_memory is None or len(buffers.tokens) > LARGEST_GRAPH:
            return launch
        launch()  # compiles the kernels, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        stream = self._capture_stream
        with torch.cuda.graph(graph, self.graph_memory, stream, capture_error_mode="thread_local"):
            launch()
        return graph.replay

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def forward(self, step: StepBuffers) -> Tensor:
        """`Transformer.forward` and the reduction into `step.reduced`. Returns the scored hidden states."""
        model, ops = self.model, TritonOps(self.model, step, self.dtype, self.ops)
        kv = [(*layer, self.page_table) for layer in self.pool.layers]
        hidden = model(step.tokens, step.beliefs, step.positions, kv, None, ops)
        hidden = hidden.index_select(0, step.rows)
        for rows in self.row_chunks(len(hidden)):
            sampling = Sampling(*(column[rows] for column in step.sampling))
            logits = ops.linear(model.head, hidden[rows])
            reduce.reduce_logits(logits, sampling, model.config.mask_id, step.reduced[:, rows])
        return hidden

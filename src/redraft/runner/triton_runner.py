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
from redraft.models.roles import Roles
from redraft.models.transformer import Transformer
from redraft.runner.buckets import (
    LARGEST_GRAPH,
    Bucket,
    StepBuffers,
    bucket_of,
    serving_buckets,
    smallest_holding,
)
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import PackedStep, tiles_of
from redraft.runner.self_conditioning import Conditioning
from redraft.runner.triton_ops import TritonOps
from redraft.runner.triton_products import Products

NO_CONDITIONING = Conditioning({}, {}, frozenset())


class TritonRunner(ModelRunner):
    name = "Triton and CUDA graphs"
    logits_at_once = 2**26

    def __init__(self, model: Transformer, pool: KVPool, graphs: bool = True, eight_bit: bool = True) -> None:
        super().__init__(model, pool)
        self.dtype = pool.dtype
        self.products = Products(pool.dtype, eight_bit and pool.dtype != torch.float32)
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
            if buffers.bucket in self._buckets and buffers not in self._launches and not self._serving:
                self._launches[buffers] = self._capture(buffers)
            self._launches.get(buffers, partial(self._launch, buffers))()
            scored = len(step.rows)
            reduced, hidden = buffers.read(scored), buffers.hidden[:scored]
            soft = buffers.soft_made[:scored] if step.conditioning and buffers.soft_made is not None else None
            if step.edits:
                reduced = self._with_edits(reduced, hidden, soft, step)
            if soft is not None:
                self.keep_soft_embeddings(step, soft if self.model.scores else soft.zero_())
            return reduced, hidden

    def _with_edits(self, reduced: Floats, hidden: Tensor, soft: Tensor | None, step: PackedStep) -> Floats:
        """Edited rows are reduced again, outside the graph, so that the others pay nothing."""
        assert step.edits
        rows, edits = list(step.edits), dict(enumerate(step.edits.values()))
        sampling = None if step.sampling is None else step.sampling[:, rows]
        tempering = None if step.tempering is None else step.tempering[rows]
        own_soft = None if soft is None else soft[rows]
        again = self.reduce(hidden[rows].float(), sampling, True, edits, tempering, own_soft)
        if soft is not None and own_soft is not None:
            soft[rows] = own_soft
        reduced = np.pad(reduced, ((0, len(again) - len(reduced)), (0, 0)))
        reduced[:, rows] = again
        return reduced

    def on_device(self) -> AbstractContextManager[None]:
        """Triton launches on the current GPU, wherever its arguments lie."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def stage(self, step: PackedStep) -> StepBuffers:
        self._send_page_table(np.concatenate(step.pages))
        tiles = tiles_of(step.spans, step.pages, self._tile_size)
        bucket = bucket_of(step, tiles)
        if self._serving and bucket not in self._buckets:
            bucket = smallest_holding(bucket, self._buckets) or bucket
        buffers = self._buffers(bucket)
        buffers.load(step, tiles, self.model.config.has_windows)
        if buffers.soft_shown is not None:
            self.soft_embeddings.show(step.conditioning or NO_CONDITIONING, buffers.soft_shown)
        return buffers

    def _buffers(self, bucket: Bucket) -> StepBuffers:
        """Those of a step too large for a graph are not kept."""
        if bucket in self._buckets:
            return self._buckets[bucket]
        config, has_graph = self.model.config, bucket.positions <= LARGEST_GRAPH
        buffers = StepBuffers(bucket, self.device, config.hidden_size, self.dtype)
        if config.self_conditioning_width:
            shown, made = self._graphs_soft_embeddings if has_graph else self._soft_buffers(bucket.positions)
            buffers.soft_shown, buffers.soft_made = shown[: bucket.positions], made[: bucket.rows]
        if has_graph:
            self._buckets[bucket] = buffers
        return buffers

    @cached_property
    def _graphs_soft_embeddings(self) -> Tensor:
        return self._soft_buffers(LARGEST_GRAPH)

    def _soft_buffers(self, positions: int) -> Tensor:
        return torch.zeros(2, positions, self.model.config.hidden_size, device=self.device)

    @torch.inference_mode()
    def prepare_to_serve(self, most_positions: int) -> None:
        """Captures a graph for each size of step, on padding alone. From then on none is captured, since that
        stalls every client: a step takes the smallest graph that holds it."""
        with self.on_device():
            has_adapter = self.model.config.draft_adapter is not None
            for bucket in serving_buckets(min(most_positions, LARGEST_GRAPH), self._tile_size, has_adapter):
                buffers = self._buffers(bucket)
                buffers.clear()
                self._launches[buffers] = self._capture(buffers)
        self._serving = most_positions

    def close(self) -> None:
        self._forget_graphs()
        vars(self).pop("_graphs_soft_embeddings", None)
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
        if self.graph_memory is None:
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
        model, config, bucket = self.model, self.model.config, step.bucket
        ops = TritonOps(model, step, self.products, self.ops)
        kv = [(*layer, self.page_table) for layer in self.pool.layers]
        open_rows = step.open if config.causal_context else None
        roles = Roles(open_rows, step.adapted if bucket.adapted else None, step.soft_shown)
        if bucket.rows < bucket.positions:  # then the last layer can skip the other positions
            hidden = model(step.tokens, step.beliefs, step.positions, kv, step.rows, ops, roles)
        else:
            hidden = model(step.tokens, step.beliefs, step.positions, kv, None, ops, roles)[step.rows]
        for rows in self.row_chunks(len(hidden)):
            self._score(hidden[rows], step, rows)
        return hidden

    def _score(self, hidden: Tensor, step: StepBuffers, rows: slice) -> None:
        model, config, reduced = self.model, self.model.config, step.reduced[:, rows]
        logits, sampling = (
            self.products.linear(model.head, hidden),
            Sampling(*(each[rows] for each in step.sampling)),
        )
        reduce.reduce_logits(
            logits, sampling, config.mask_id, reduced, step.tempering[rows], config.logit_cap
        )
        if step.soft_made is not None:
            probabilities = reduce.probabilities(logits, reduced, config.mask_id, self.dtype)
            step.soft_made[rows] = model.embedding.expected(probabilities)

"""The GPU fast path: the plain model's weights, run through Triton kernels as one CUDA graph a bucket."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from redraft.decoding.canvas import Floats
from redraft.engine.buckets import Bucket, StepBuffers, bucket_of, tiles_of
from redraft.engine.kv import KVPool
from redraft.engine.packing import PackedStep
from redraft.engine.runner import Runner
from redraft.kernels.gpu import attention, matmul, pointwise, reduce, routing
from redraft.kernels.quantization import Quantized, hadamard, spread
from redraft.kernels.sampling import Sampling
from redraft.models.layers import Head, Linear
from redraft.models.quantized import QuantizedLinear
from redraft.models.transformer import MLP, Layer, MoE, Rotation, SelfAttention, Transformer

LARGEST_GRAPH = 2048  # positions; beyond, launches are a small share of the step
FEW_POSITIONS = 64  # beyond, unquantised products go to cuBLAS


class FusedRunner(Runner):
    name = "Triton and CUDA graphs"
    logits_at_once = 2**26

    def __init__(self, model: Transformer, pool: KVPool, graphs: bool = True) -> None:
        super().__init__(model, pool)
        self.dtype = pool.memory.dtype
        self.graph_memory = torch.cuda.graph_pool_handle() if graphs and self.device.type == "cuda" else None
        self._tile_size = attention.tile_positions(model.config.heads, model.config.kv_heads)
        self._buckets: dict[Bucket, StepBuffers] = {}
        self._launches: dict[StepBuffers, Callable[[], object]] = {}
        self._total: Callable[[Tensor], Tensor] | None = None

    def sum_shards_with(self, total: Callable[[Tensor], Tensor]) -> None:
        super().sum_shards_with(total)
        self._total = total
        self._launches.clear()  # these were captured without it
        self.graph_memory = self.graph_memory and torch.cuda.graph_pool_handle()

    @torch.inference_mode()
    def run(self, step: PackedStep) -> Floats:
        with self.on_device():
            buffers = self.stage(step)
            if buffers not in self._launches:
                self._launches[buffers] = self._capture(buffers)
            self._launches[buffers]()
            return buffers.read(len(step.rows))

    def on_device(self) -> AbstractContextManager[None]:
        """Triton launches on the current GPU, wherever its arguments lie."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def stage(self, step: PackedStep) -> StepBuffers:
        tiles = tiles_of(step, self._tile_size)
        bucket = bucket_of(step, tiles)
        if bucket not in self._buckets:
            self._buckets[bucket] = StepBuffers(bucket, self.device)
        self._buckets[bucket].load(step, tiles)
        return self._buckets[bucket]

    def _capture(self, buffers: StepBuffers) -> Callable[[], object]:
        """Running a step twice is harmless: it writes the same keys and values again."""

        def launch() -> None:
            buffers.send()
            self.forward(buffers)
            buffers.fetch()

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
        model, config = self.model, self.model.config
        add_norm = partial(pointwise.add_norm, eps=config.norm_eps, dtype=self.dtype)
        rotation = model.rotation(step.positions)
        counts = step.slots.new_zeros(config.layers, config.moe.experts if config.moe else 0)
        x = pointwise.embed(model.embedding.weight, step.tokens, step.beliefs, config.mask_id or 0)
        update = routed = None
        for layer, (keys, values), own_counts in zip(model.layers, self.pool.layers, counts, strict=True):
            assert isinstance(layer, Layer)
            normed = add_norm(x, update, routed, layer.attention_norm.weight)
            update, _ = self._summed(self._attend(layer.attention, normed, rotation, step, keys, values))
            if isinstance(layer.mlp, MoE):
                exact = torch.empty_like(x)  # for the router
                normed = add_norm(x, update, None, layer.mlp_norm.weight, out_float32=exact)
                update, routed = self._summed(*_moe(layer.mlp, normed, exact, step, own_counts))
            else:
                normed = add_norm(x, update, None, layer.mlp_norm.weight)
                update, routed = self._summed(_mlp(layer.mlp, normed))
        hidden = add_norm(x, update, routed, model.norm.weight).index_select(0, step.rows)
        for rows in self.row_chunks(len(hidden)):
            sampling = Sampling(*(column[rows] for column in step.sampling))
            reduce.reduce_logits(
                _linear(model.head, hidden[rows]), sampling, config.mask_id, step.reduced[:, rows]
            )
        return hidden

    def _summed(
        self, update: Tensor | None, routed: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """`add_norm` sums a position's parts itself, unless other shards hold some of them."""
        if not self._total:
            return update, routed
        parts = [each.view(len(each), -1, each.shape[-1]) for each in (update, routed) if each is not None]
        return self._total(torch.cat([each.float() for each in parts], dim=1).sum(dim=1)), None

    def _attend(
        self,
        module: SelfAttention,
        x: Tensor,
        rotation: Rotation,
        step: StepBuffers,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        config = self.model.config
        norms = [*module.q_norm.parameters(), *module.k_norm.parameters()]
        qkv = _linear(module.qkv, x)
        queries = pointwise.rotate_and_store(qkv, norms, config.norm_eps, rotation, step.slots, keys, values)
        mixed = attention.attend(queries, keys, values, step.tiles, step.visible)
        return _linear(module.out, mixed.flatten(1), in_parts=True)


def _moe(
    module: MoE, x: Tensor, exact: Tensor, step: StepBuffers, counts: Tensor
) -> tuple[Tensor | None, Tensor]:
    """The shared expert's output, and each routed pair's."""
    router, moe = module.router, module.router.config
    logits = exact @ router.weight.T  # in float32, cuBLAS is the faster
    bias = router.expert_bias if moe.scoring == "sigmoid" else None
    settings = moe.top_k, moe.groups, moe.top_groups, moe.scale
    routes = routing.route(logits, router.skew(len(x)), bias, step.slots, counts, *settings)
    if held := module.held:
        own = slice(held.start, held.stop)
        routes = routes._replace(counts=routes.counts[own], pairs=routes.pairs[own], whole=False)
    inner = matmul.experts_up(*_operands(module.experts_gate_up, x), routes)
    routed = matmul.experts_down(*_operands(module.experts_down, inner), routes)
    return None if module.shared is None else _mlp(module.shared, x), routed.unflatten(0, (len(x), -1))


def _mlp(module: MLP, x: Tensor) -> Tensor:
    return _linear(module.down, _linear(module.gate_up, x, gated=True), in_parts=True)


def _linear(module: nn.Module, x: Tensor, gated: bool = False, in_parts: bool = False) -> Tensor:
    if isinstance(module, Linear) and len(x) > FEW_POSITIONS:
        return pointwise.swiglu(module(x)) if gated else module(x)  # cuBLAS
    assert isinstance(module, Linear | QuantizedLinear)
    dtype = torch.float32 if isinstance(module, Head) else getattr(module, "output_dtype", x.dtype)
    return matmul.linear(*_operands(module, x), module.bias, dtype, gated=gated, in_parts=in_parts)


def _operands(module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | Quantized]:
    if not isinstance(module, QuantizedLinear):
        return x, module.get_parameter("weight")
    rotate = partial(matmul.linear, weight=hadamard(x.device, x.dtype))
    return spread(x, rotate) if module.spreads else x, module.quantized

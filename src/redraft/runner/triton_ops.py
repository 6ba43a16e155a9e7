"""The model's operations on Triton kernels."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from redraft.kernels import reference
from redraft.kernels.gpu import attention, matmul, pointwise, routing
from redraft.kernels.quantization import KernelWeight, hadamard, hadamard_rotate
from redraft.models.config import Activation
from redraft.models.feed_forward import MoE
from redraft.models.layers import Embedding, Projection, RMSNorm
from redraft.models.ops import Ops, Rotation
from redraft.models.transformer import SelfAttention, Transformer
from redraft.runner.buckets import StepBuffers

FEW_POSITIONS = 64  # beyond, unquantised products go to cuBLAS


@dataclass
class Residual:
    """The residual stream, and updates that the next norm's kernel will add to it."""

    stream: Tensor
    update: Tensor | None = None  # perhaps in several parts for each position
    routed: Tensor | None = None  # each chosen expert's


class TritonOps(Ops):
    """For one step."""

    def __init__(self, model: Transformer, step: StepBuffers, dtype: torch.dtype, plain: Ops) -> None:
        super().__init__(plain.sum_over_shards)
        self.step, self.dtype, specs = step, dtype, model.config.layer_specs
        # One row for each layer, zeroed in one launch.
        most_experts = max(spec.moe.experts if spec.moe else 0 for spec in specs)
        self._expert_counts = iter(step.slots.new_zeros(len(specs), most_experts))
        self._before_routers = {
            getattr(layer, "router_norm", layer.mlp_norm)
            for layer in model.layers
            if isinstance(layer.mlp, MoE)
        }
        self._router_input: Tensor | None = None  # that norm's output, in float32

    def embed(self, module: Embedding, tokens: Tensor, beliefs: Tensor | None) -> Residual:
        assert beliefs is not None
        return Residual(pointwise.embed(module.weight, tokens, beliefs, module.mask_id or 0, module.scale))

    def norm(self, module: RMSNorm, x: Residual) -> Tensor:
        self._router_input = torch.empty_like(x.stream) if module in self._before_routers else None
        update, routed, x.update, x.routed = x.update, x.routed, None, None
        return pointwise.add_norm(
            x.stream, update, routed, module.gain, module.eps, self.dtype, self._router_input
        )

    def linear(self, module: Projection, x: Tensor) -> Tensor:
        return _linear(module, x)

    def gated_linear(self, module: Projection, x: Tensor, activation: Activation) -> Tensor:
        return _linear(module, x, activation)

    def output_linear(self, module: Projection, x: Tensor) -> Tensor:
        return _linear(module, x, in_parts=True)

    def attend(
        self, module: SelfAttention, qkv: Tensor, rotation: Rotation, kv: tuple[Tensor, Tensor, Tensor]
    ) -> Tensor:
        step, spec = self.step, module.spec
        norms = [each for each in (module.q_norm, module.k_norm) if isinstance(each, RMSNorm)]
        gains, eps = [norm.gain for norm in norms], module.eps
        if spec.value_norm or spec.values_from_keys or rotation.query_gain is not None:
            heads = qkv.unflatten(-1, (-1, spec.head_dim)).split(module.head_counts, dim=1)
            q = heads[0] if rotation.query_gain is None else heads[0] * rotation.query_gain
            v = reference.rms_norm(heads[-1], None, eps) if spec.value_norm else heads[-1]
            qkv = torch.cat([q, heads[1], v], dim=1).flatten(1)
        queries = pointwise.rotate_and_store(qkv, gains, eps, rotation[:2], step.slots, *kv[:2])
        seen = step.block_starts, step.visible, step.ancestors
        return attention.attend(queries, *kv, step.tiles, *seen, spec.window, spec.query_scale).flatten(1)

    def experts(self, module: MoE, x: Tensor, router_input: Tensor, blocks: Tensor | None) -> Tensor:
        """[positions, top_k, hidden]: each chosen expert's weighted output."""
        router, moe = module.router, module.router.config
        assert self._router_input is not None
        if moe.normalise or moe.expert_scales or moe.capacity:
            raise NotImplementedError("this router has no kernel")
        logits = router.logits(self._router_input)  # in float32, cuBLAS is the faster
        bias = router.expert_bias if moe.scoring == "sigmoid" else None
        settings = moe.top_k, moe.groups, moe.top_groups, moe.scale
        counts = next(self._expert_counts)[: moe.experts]
        routes = routing.route(logits, bias, self.step.slots, counts, *settings)
        if held := module.held:
            own = slice(held.start, held.stop)
            routes = routes._replace(counts=routes.counts[own], pairs=routes.pairs[own])
        inner = matmul.experts_up(*_operands(module.experts_gate_up, x), routes, module.activation)
        return matmul.experts_down(*_operands(module.experts_down, inner), routes).unflatten(0, (len(x), -1))

    def add(self, residual: Residual, *updates: Tensor) -> Residual:
        """`add_norm` sums a position's parts itself, unless other shards hold some of them."""
        if self.sum_over_shards:
            parts = [each.view(len(each), -1, each.shape[-1]).float() for each in updates]
            updates = (self.sum_over_shards(torch.cat(parts, dim=1).sum(dim=1)),)
        return Residual(residual.stream, *reversed(updates))

    def total(self, *updates: Tensor) -> Residual:
        zeros = updates[0].new_zeros(len(updates[0]), updates[0].shape[-1], dtype=torch.float32)
        return self.add(Residual(zeros), *updates)

    def add_normed(self, norm: RMSNorm, residual: Residual | None, stream: Residual) -> Residual:
        normed = pointwise.add_norm(
            stream.stream, stream.update, stream.routed, norm.gain, norm.eps, torch.float32
        )
        return Residual(normed) if residual is None else Residual(_settled(residual), normed)

    def stream(self, x: Tensor) -> Residual:
        return Residual(x)

    def scale_rows(self, x: Residual | Tensor, factors: Tensor) -> Residual | Tensor:
        return Residual(_settled(x) * factors) if isinstance(x, Residual) else (x * factors).to(x.dtype)

    def normalise_rows(self, x: Residual, chosen: Tensor, eps: float) -> Residual:
        return Residual(super().normalise_rows(_settled(x), chosen, eps))


def _settled(x: Residual) -> Tensor:
    pending = (each for each in (x.update, x.routed) if each is not None)
    return sum((each.view(len(each), -1, each.shape[-1]).float().sum(dim=1) for each in pending), x.stream)


def _linear(
    module: Projection, x: Tensor, activation: Activation | None = None, in_parts: bool = False
) -> Tensor:
    if len(x) > FEW_POSITIONS and not module.quantized:
        return pointwise.glu(module(x), activation) if activation else module(x)  # cuBLAS
    dtype = torch.float32 if module.float32_output else x.dtype
    return matmul.linear(*_operands(module, x), module.bias, dtype, activation=activation, in_parts=in_parts)


def _operands(module: Projection, x: Tensor) -> tuple[Tensor, KernelWeight]:
    if module.rotates:
        x = hadamard_rotate(x, partial(matmul.linear, weight=(hadamard(x.device, x.dtype), None, None)))
    return x, module.kernel_weight

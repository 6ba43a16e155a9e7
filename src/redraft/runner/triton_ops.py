"""The model's operations on Triton kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from redraft.kernels.gpu import attention, matmul, pointwise, routing
from redraft.kernels.quantization import Quantized, hadamard, hadamard_rotate
from redraft.models.layers import Embedding, Head, Linear, RMSNorm
from redraft.models.ops import Ops
from redraft.models.transformer import MoE, SelfAttention, Transformer
from redraft.quantization.linear import QuantizedLinear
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
        self.step, self.dtype, config = step, dtype, model.config
        # One row for each layer, zeroed in one launch.
        self._expert_counts = iter(
            step.slots.new_zeros(config.layers, config.moe.experts if config.moe else 0)
        )
        self._before_routers = {layer.mlp_norm for layer in model.layers if isinstance(layer.mlp, MoE)}
        self._router_input: Tensor | None = None  # that norm's output, in float32

    def embed(self, module: Embedding, tokens: Tensor, beliefs: Tensor | None) -> Residual:
        assert beliefs is not None
        return Residual(pointwise.embed(module.weight, tokens, beliefs, module.mask_id or 0))

    def norm(self, module: RMSNorm, x: Residual) -> Tensor:
        self._router_input = torch.empty_like(x.stream) if module in self._before_routers else None
        update, routed, x.update, x.routed = x.update, x.routed, None, None
        return pointwise.add_norm(
            x.stream, update, routed, module.weight, module.eps, self.dtype, self._router_input
        )

    def linear(self, module: nn.Module, x: Tensor) -> Tensor:
        return _linear(module, x)

    def gated_linear(self, module: nn.Module, x: Tensor) -> Tensor:
        return _linear(module, x, gated=True)

    def output_linear(self, module: nn.Module, x: Tensor) -> Tensor:
        return _linear(module, x, in_parts=True)

    def attend(
        self, module: SelfAttention, qkv: Tensor, rotation: Any, kv: tuple[Tensor, Tensor, Tensor]
    ) -> Tensor:
        step, gains = self.step, [*module.q_norm.parameters(), *module.k_norm.parameters()]
        queries = pointwise.rotate_and_store(
            qkv, gains, getattr(module.q_norm, "eps", 0.0), rotation, step.slots, *kv[:2]
        )
        return attention.attend(queries, *kv, step.tiles, step.visible, step.ancestors).flatten(1)

    def experts(self, module: MoE, x: Tensor) -> Tensor:
        """[positions, top_k, hidden]: each chosen expert's weighted output."""
        router, moe = module.router, module.router.config
        assert self._router_input is not None
        logits = self._router_input @ router.weight.T  # in float32, cuBLAS is the faster
        bias = router.expert_bias if moe.scoring == "sigmoid" else None
        settings = moe.top_k, moe.groups, moe.top_groups, moe.scale
        routes = routing.route(
            logits, router.skew(len(x)), bias, self.step.slots, next(self._expert_counts), *settings
        )
        if held := module.held:
            own = slice(held.start, held.stop)
            routes = routes._replace(counts=routes.counts[own], pairs=routes.pairs[own])
        inner = matmul.experts_up(*_operands(module.experts_gate_up, x), routes)
        return matmul.experts_down(*_operands(module.experts_down, inner), routes).unflatten(0, (len(x), -1))

    def add(self, residual: Residual, *updates: Tensor) -> Residual:
        """`add_norm` sums a position's parts itself, unless other shards hold some of them."""
        if self.sum_over_shards:
            parts = [each.view(len(each), -1, each.shape[-1]).float() for each in updates]
            updates = (self.sum_over_shards(torch.cat(parts, dim=1).sum(dim=1)),)
        return Residual(residual.stream, *reversed(updates))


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
    return hadamard_rotate(x, rotate) if module.rotates else x, module.quantized

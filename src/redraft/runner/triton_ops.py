"""The model's operations on Triton kernels.

Sums and norms launch nothing. They wait for the product that reads them, which knows the form that it wants.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu import attention, pointwise, routing, stream
from redraft.kernels.gpu.inputs import Form, Input
from redraft.models.config import Activation
from redraft.models.feed_forward import MoE
from redraft.models.layers import Embedding, OutputScale, Projection, RMSNorm, Router
from redraft.models.ops import Ops, Rotation
from redraft.models.transformer import MLPBesideExpertsLayer, SelfAttention, Transformer
from redraft.runner.buckets import StepBuffers
from redraft.runner.skewed_router import SkewedRouter
from redraft.runner.triton_products import FEW_POSITIONS, Products, first_halves


@dataclass
class Residual:
    """The residual stream, or an update to it."""

    formula: stream.Formula

    def __len__(self) -> int:
        return len(self.formula.first_tensor)

    def prepare(self, wanted: Sequence[tuple[RMSNorm, Form]]) -> stream.Norms:
        """The caller launches a kernel on the result, after which the formula is just its value."""
        eps = wanted[0][0].eps if wanted else 0
        norms = stream.Norms.of(self.formula, [(norm.gain, form) for norm, form in wanted], eps)
        self.formula = stream.parts(norms.settled)
        return norms

    def normed(self, *wanted: tuple[RMSNorm, Form]) -> tuple[Input, ...]:
        stream.norm(norms := self.prepare(wanted))
        return norms.inputs

    def settled(self) -> Tensor:
        if self.formula.terms or self.formula.first_tensor.ndim == 3:
            self.normed()
        return self.formula.first_tensor.float()


class Normed(NamedTuple):
    norm: RMSNorm
    residual: Residual


class TritonOps(Ops):
    """For one step."""

    def __init__(self, model: Transformer, step: StepBuffers, products: Products, plain: Ops) -> None:
        super().__init__(plain.sum_over_shards)
        self.step, self.products, specs = step, products, model.config.layer_specs
        self._tile_size = attention.tile_positions_for(specs)
        self._routed_slots: Tensor | None = step.slots
        # One row for each layer, zeroed in one launch.
        most_experts = max(spec.moe.experts if spec.moe else 0 for spec in specs)
        self._expert_counts = iter(step.slots.new_zeros(len(specs), most_experts))

    def embed(self, module: Embedding, tokens: Tensor, beliefs: Tensor | None) -> Residual:
        assert beliefs is not None
        return self.stream(pointwise.embed(module.weight, tokens, beliefs, module.mask_id or 0, module.scale))

    def stream(self, x: Tensor) -> Residual:
        return Residual(stream.parts(x))

    def norm(self, module: RMSNorm, x: Residual) -> Normed:
        return Normed(module, x)

    def to_torch(self, x: Normed) -> Tensor:
        return x.residual.normed((x.norm, Form(self.products.dtype)))[0].data

    def _input(self, module: Projection, x: Tensor | Normed) -> Tensor | Input:
        if isinstance(x, Tensor):
            return x
        return x.residual.normed((x.norm, self.products.form(module, len(x.residual))))[0]

    def linear(self, module: Projection, x: Tensor | Normed) -> Tensor:
        return self.products.linear(module, self._input(module, x))

    def gated_linear(self, module: Projection, x: Normed, activation: Activation) -> Tensor:
        return self.products.linear(module, self._input(module, x), activation)

    def output_linear(self, module: Projection, x: Tensor) -> Residual:
        return self.stream(self.products.in_parts(module, x))

    def attend(
        self, module: SelfAttention, qkv: Tensor, rotation: Rotation, kv: tuple[Tensor, Tensor, Tensor]
    ) -> Tensor:
        step, spec = self.step, module.spec
        gains = [each.gain for each in (module.q_norm, module.k_norm) if isinstance(each, RMSNorm)]
        queries = pointwise.rotate_and_store(
            qkv, gains, module.eps, rotation, step.slots, *kv[:2], spec.value_norm, spec.values_from_keys
        )
        mixed = attention.attend(
            queries, *kv, step.tiles, self._tile_size, step.block_starts, step.visible, step.ancestors,
            spec.window, spec.query_scale, step.bucket.many_keys,
        )  # fmt: skip
        return mixed.flatten(1)

    def adapt(self, module: SelfAttention, mixed: Tensor, adapted: Tensor) -> Residual:
        """The first product is too narrow to fill the card unless it is split. The second takes its parts."""
        assert module.adapter
        narrow = self.products.in_parts(module.adapter_down, mixed, mixed.dtype)
        wide = self.products.linear(module.adapter_up, narrow.flatten(0, 1)).unflatten(0, narrow.shape[:2])
        return Residual(stream.kept_where(stream.parts(wide), adapted, module.adapter.scale))

    def moe(self, module: MoE, x: Normed, blocks: Tensor | None) -> list[Residual]:
        return self._moe(module, x.residual, x.norm, [x.norm, x.norm], blocks)

    def moe_with_own_norms(self, layer: MLPBesideExpertsLayer, x: Residual) -> list[Residual]:
        return self._moe(layer.mlp, x, layer.router_norm, [layer.experts_norm, layer.mlp_norm], None)

    def _moe(
        self, module: MoE, x: Residual, router_norm: RMSNorm, norms: list[RMSNorm], blocks: Tensor | None
    ) -> list[Residual]:
        """`norms` are the routed experts' and the shared one's."""
        forms = [self.products.form(each, len(x)) for each in first_halves(module)]
        wanted = list(zip(norms, forms, strict=False))
        distinct = list(dict.fromkeys(wanted))
        written, routes = self._norm_and_route(module.router, router_norm, x, distinct, blocks)
        if held := module.held:
            own = slice(held.start, held.stop)
            routes = routes._replace(counts=routes.counts[own], pairs=routes.pairs[own])
        outputs = self.products.experts(module, [written[distinct.index(each)] for each in wanted], routes)
        return list(map(self.stream, outputs))

    def _norm_and_route(
        self,
        router: Router,
        norm: RMSNorm,
        x: Residual,
        wanted: list[tuple[RMSNorm, Form]],
        blocks: Tensor | None,
    ) -> tuple[Sequence[Input], routing.Routes]:
        moe, capacity = router.config, None
        lists = _rule(router), self._routed_slots, next(self._expert_counts)[: moe.experts]
        if moe.capacity and moe.routing_block and blocks is not None:
            sizes = triton.next_power_of_2(moe.routing_block), moe.capacity
            capacity = routing.Capacity(blocks, *map(tl.constexpr, sizes))
        elif len(x) <= FEW_POSITIONS and x.formula.only_adds:
            skew = router.table if isinstance(router, SkewedRouter) else None
            weights, norms = (
                routing.RouterWeights(norm.gain, router.weight, moe.logit_scale, skew),
                x.prepare(wanted),
            )
            return norms.inputs, routing.norm_and_route(norms, weights, *lists)
        *written, exact = x.normed(*wanted, (norm, Form(torch.float32)))
        return written, routing.route(router.logits(exact.data), *lists, capacity)

    def select(self, x: Tensor | Residual, rows: Tensor) -> Tensor | Residual:
        self._routed_slots = None  # spare rows repeat the first position, and so add no expert
        if isinstance(x, Tensor):
            return x.index_select(0, rows)
        return self.stream(x.settled().index_select(0, rows))

    def total(self, *updates: Residual) -> Residual:
        """The next norm sums a position's parts, unless other shards hold some of them."""
        update = Residual(stream.total(*(each.formula for each in updates)))
        return self.stream(self.sum_over_shards(update.settled())) if self.sum_over_shards else update

    def add(self, residual: Residual, *updates: Residual) -> Residual:
        return Residual(stream.total(residual.formula, self.total(*updates).formula))

    def add_normed(self, norm: RMSNorm, residual: Residual | None, update: Residual) -> Residual:
        normed = stream.normed(update.formula, norm.gain, norm.eps)
        return Residual(normed if residual is None else stream.total(residual.formula, normed))

    def scale_output(self, module: OutputScale, x: Residual, open_rows: Tensor | None) -> Residual:
        assert open_rows is not None
        return Residual(stream.scaled_by_role(x.formula, open_rows, module.open, module.finished))

    def normalise_rows(self, x: Residual, chosen: Tensor, eps: float) -> Residual:
        return Residual(stream.normed_where(x.formula, chosen, eps))


def _rule(router: Router) -> routing.Rule:
    moe, sigmoid = router.config, router.config.scoring == "sigmoid"
    settings = (moe.scale, moe.top_k > 1) if sigmoid else (1.0, moe.normalise)
    sizes = moe.top_k, moe.groups, moe.experts // moe.groups, moe.top_groups
    return routing.Rule(
        router.expert_bias if sigmoid else None,
        router.expert_scales if moe.expert_scales else None,
        *map(tl.constexpr, (*settings, *sizes)),
    )

"""Fits a run into memory before it starts, or says what would fit."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from torch import nn

from redraft.checkpoint.model_loader import build_empty
from redraft.errors import RedraftError
from redraft.models.config import LayerSpec, ModelConfig
from redraft.models.layers import Linear
from redraft.training.recipe import Recipe

HEADROOM = 0.9  # the allocator wastes the rest
TRAINED_BYTES = 16  # a float32 weight, its gradient and Adam's two moments
SUGGESTED_RANK = 32


class Plan(NamedTuple):
    """Neither choice changes the result."""

    micro_batch_size: int
    gradient_checkpointing: bool


@dataclass(frozen=True)
class Budget:
    config: ModelConfig
    recipe: Recipe
    positions: int  # that the longest example feeds
    frozen_bytes: int  # of one weight that is not trained
    activation_bytes: int
    logits_at_once: int
    dense_scores: bool  # whether attention keeps its [length, length] scores
    processes: int
    free: float  # bytes, for each process

    def plan(self) -> Plan:
        """The fastest that fits, within what the recipe fixes."""
        if plan := self._fitting():
            return plan
        least = min(map(self.needed, self._plans()))
        remedies = ", or with ".join(self._remedies())
        advice = f"it would fit with {remedies}" if remedies else "use a smaller model"
        raise RedraftError(
            f"this run needs about {least / 1e9:.1f} GB in each process, which has {self.free / 1e9:.1f} GB; "
            + advice
        )

    def needed(self, plan: Plan) -> float:
        a_logit = 24 if self.config.logit_cap else 16  # bytes, with its copies and gradient
        return (self._weights() + self._activations(plan) + a_logit * self.logits_at_once) / HEADROOM

    def _plans(self) -> list[Plan]:
        recipe, share = self.recipe, math.ceil(self.recipe.batch_size / self.processes)
        sizes = [min(recipe.micro_batch_size, share)] if recipe.micro_batch_size else range(share, 0, -1)
        recomputing = (
            [False, True] if recipe.gradient_checkpointing is None else [recipe.gradient_checkpointing]
        )
        return [Plan(size, recomputes) for recomputes in recomputing for size in sizes]

    def _fitting(self) -> Plan | None:
        return next((plan for plan in self._plans() if self.needed(plan) <= self.free), None)

    def _remedies(self) -> list[str]:
        free = replace(self, recipe=replace(self.recipe, micro_batch_size=None, gradient_checkpointing=None))
        if free._fitting():
            return ["micro_batch_size and gradient_checkpointing left unset"]
        shorter = {
            f"max_length={length}": replace(free, positions=2 * length) for length in (4096, 2048, 1024, 512)
        }
        more = {f"{count} devices like it": replace(free, processes=count) for count in (2, 4, 8, 16, 32, 64)}
        lora = {
            f"lora_rank={SUGGESTED_RANK}": replace(
                free, recipe=replace(free.recipe, lora_rank=SUGGESTED_RANK)
            )
        }
        firsts = (
            next((name for name, each in kind.items() if each._fitting()), "")
            for kind in (lora, shorter, more)
        )
        return [name for name in firsts if name]

    def _weights(self) -> float:
        sizes = _sizes(self.config)
        if rank := self.recipe.lora_rank:
            held = sizes.total * self.frozen_bytes + rank * sizes.adapted * TRAINED_BYTES
            in_use = self.frozen_bytes
        else:
            held, in_use = sizes.total * TRAINED_BYTES, 8  # a whole weight and its whole gradient
        gathered = (
            (sizes.outer + 2 * sizes.layer) if self.processes > 1 else max(sizes.layer, sizes.outer) / 2
        )
        served = sizes.total * self.frozen_bytes if self.recipe.validation_data else 0
        return held / self.processes + gathered * in_use + served

    def _activations(self, plan: Plan) -> float:
        config, width = self.config, self.config.hidden_size
        a_layer = max(map(self._layer_activations, config.layer_specs))
        passes = 2 if self.recipe.objective == "dparallel" else 1
        positions = plan.micro_batch_size * self.positions * passes
        # In mixed precision, each layer's 16-bit copy of its weights is kept for the gradient too.
        casts = 2 * _sizes(config).layer if self.activation_bytes == 2 and not self.recipe.lora_rank else 0
        layers = 2 if plan.gradient_checkpointing else config.layers + 1
        outside_layers = 4 * width * config.layers
        if config.self_conditioning_width:
            outside_layers += 4 * 6 * width + self.activation_bytes * 4 * config.self_conditioning_width
        return layers * (positions * a_layer + casts) + positions * outside_layers

    def _layer_activations(self, spec: LayerSpec) -> int:
        """In bytes, for one position."""
        width, heads = self.config.hidden_size, (spec.heads + spec.kv_heads) * spec.head_dim
        narrow = 2 * width + 4 * heads + 4 * spec.mlp_width
        if spec.moe:
            narrow += spec.moe.top_k * (3 * width + 4 * spec.moe.width)
        if self.dense_scores:
            narrow += spec.heads * self.positions
        norms = 2 + 2 * spec.output_norms + 4 * spec.mlp_beside_experts
        in_float32 = 2 * norms * width + 2 * heads
        return 4 * in_float32 + self.activation_bytes * narrow


class Sizes(NamedTuple):
    total: int
    layer: int  # the largest
    outer: int  # all but the layers
    adapted: int  # LoRA's weights at rank 1


@cache
def _sizes(config: ModelConfig) -> Sizes:
    model = build_empty(config)
    total, layers = _count(model), [_count(layer) for layer in model.layers]
    adapted = sum(sum(each.weight.shape) for each in model.layers.modules() if isinstance(each, Linear))
    return Sizes(total, max(layers), total - sum(layers), adapted)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

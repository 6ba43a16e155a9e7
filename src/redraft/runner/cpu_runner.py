"""The CPU fast path: the model's operations on Numba kernels, with activations as NumPy arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from redraft.decoding.canvas import Ints
from redraft.decoding.spans import Span
from redraft.decoding.tree import MOST_NODES
from redraft.engine.pages import pages_for
from redraft.kernels import PAGE
from redraft.kernels.cpu import attention, pointwise, reduce, routing, soft_embedding
from redraft.kernels.cpu.packing import Array, aligned_empty, as_array
from redraft.kernels.cpu.threads import thread_count
from redraft.kernels.cpu.tile import PANEL
from redraft.kernels.sampling import Reduced, Restriction, Sampling, ban_mask, choose_tokens, gumbel_table
from redraft.models.config import Activation
from redraft.models.drafter import CANDIDATES
from redraft.models.layers import Embedding, RMSNorm
from redraft.models.ops import LayerKV, Ops, Rotation
from redraft.models.transformer import Transformer
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import slots_of, tiles_of

TILE_QUERIES, FEW_TILE_QUERIES = 64, 24
EMPTY, NOT_CHOSEN = np.zeros(0, np.float32), np.zeros((0, 0), np.int64)


class PanelKVPool(KVPool):
    """Keys and values as `kernels.cpu.attention` lays them out."""

    def layer_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return pages_for(self.tokens), kv_heads, 2, PAGE, -(-head_dim // PANEL) * PANEL

    def empty(self, size: int) -> Tensor:
        return aligned_empty((size,), self.dtype)

    @cached_property
    def _arrays(self) -> list[Array]:
        return [as_array(layer) for layer in self.layers]

    @cached_property
    def _heads_sharing(self) -> int:
        return max(spec.heads // spec.kv_heads for spec in self.config.layer_specs)

    def copy(self, sources: Ints, targets: Ints) -> None:
        for (_, head_dim), stack in self.stacks.items():
            attention.copy_slots(as_array(stack), head_dim, sources, targets)

    def read(self, layer: int, pages: Sequence[int], length: int) -> Tensor:
        keys, values = self.layers[layer][list(pages)].flatten(3).unbind(dim=2)
        keys = keys.unflatten(2, (PAGE // PANEL, -1, PANEL)).permute(0, 2, 4, 1, 3).flatten(0, 2)
        values = values.unflatten(2, (-1, PAGE, PANEL)).permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
        return torch.stack([keys, values])[:, :length, :, : self.config.layer_specs[layer].head_dim]

    def for_step(self, spans: Sequence[Span], pages: Sequence[Sequence[int]]) -> list[LayerKV]:
        visible = np.concatenate([span.visible for span in spans])
        # A short step is cut finer, or its few tiles would not share out evenly among the threads.
        queries = TILE_QUERIES if len(visible) > MOST_NODES + 1 else FEW_TILE_QUERIES
        step = (
            np.concatenate(pages),
            slots_of(spans, pages),
            # Only a layer with a window reads these.
            np.concatenate([span.block_starts() for span in spans]) if self.config.has_windows else visible,
            visible,
            np.concatenate([span.ancestors() for span in spans]),
            tiles_of(spans, pages, max(queries // self._heads_sharing, 1)),
        )
        return [(layer, *step) for layer in self._arrays]


class CpuOps(Ops):
    """For a model whose linear modules are `Packed`."""

    def from_torch(self, x: Tensor) -> Array:
        return x.contiguous().numpy()

    def to_torch(self, x: Array) -> Tensor:
        return torch.from_numpy(x)

    def norm(self, module: RMSNorm, x: Array) -> Array:
        return pointwise.rms_norm(x, module.gain_array, module.eps)

    def linear(self, module: Any, x: Array) -> Array:
        return module.matrix.multiply(x)

    def gated_linear(self, module: Any, x: Array, activation: Activation) -> Array:
        return module.matrix.multiply(x, activation=activation)

    def attend(self, module: Any, qkv: Array, rotation: Rotation, kv: LayerKV) -> Array:
        spec, (cos, sin, query_gain) = module.spec, rotation
        gains = (module.q_norm.gain_array, module.k_norm.gain_array) if spec.qk_norm else (EMPTY, EMPTY)
        query_gain = EMPTY if query_gain is None else query_gain.ravel()
        return attention.attend(
            qkv, spec.heads, spec.head_dim, spec.query_scale, spec.window or 0,
            (*gains, spec.value_norm, module.eps), (cos[:, 0], sin[:, 0], query_gain), *kv, thread_count(),
        )  # fmt: skip

    def experts(self, module: Any, x: Array, router_input: Array, blocks: Tensor | None) -> Array:
        weights, experts = module.router(torch.from_numpy(router_input), blocks)
        first = module.held.start if module.held else 0
        pairs, bounds = routing.sort_by_expert(experts.numpy(), first, module.count)
        inner = module.experts_gate_up.matrix.multiply(
            x[pairs // experts.shape[1]], bounds, module.activation
        )
        outputs = module.experts_down.matrix.multiply(inner, bounds)
        return routing.combine(outputs, pairs, weights.numpy(), thread_count())

    def soft_embed(self, module: Embedding, probabilities: Tensor) -> Tensor:
        mixed = soft_embedding.expected(probabilities.numpy(), as_array(module.weight), thread_count())
        return torch.from_numpy(mixed * np.float32(module.scale))


def expose_children(model: nn.Module) -> None:
    """torch finds a submodule only once the usual look-up has failed, and a forward finds hundreds."""
    for module in model.modules():
        vars(module).update(module.named_children())


class CpuRunner(ModelRunner):
    name = "Numba kernels"
    ops_type = CpuOps

    def __init__(self, model: Transformer, pool: KVPool) -> None:
        super().__init__(model, pool)
        expose_children(model)

    def replace_model(self, model: Transformer) -> None:
        super().replace_model(model)
        expose_children(model)

    @staticmethod
    def likeliest(logits: Tensor, kept: Tensor, guessed: Tensor) -> tuple[Tensor, Tensor]:
        count = min(CANDIDATES, logits.shape[1])
        chances, columns = reduce.likeliest(logits.numpy(), kept.numpy(), guessed.numpy(), count)
        return torch.from_numpy(chances), torch.from_numpy(columns)

    def score(self, hidden: Tensor) -> Tensor:
        logits, cap = self.model.head(hidden), self.model.config.logit_cap
        if cap:
            reduce.soft_cap(logits.numpy(), float(cap), thread_count())
        return logits

    def reduce_logits(
        self, logits: Tensor, sampling: Sampling | None, with_entropy: bool, limits: Restriction | None
    ) -> Tensor:
        config, chosen, noise = self.model.config, NOT_CHOSEN, [EMPTY] * 3
        ban_mask(logits, config.mask_id)
        if limits or (sampling and ((sampling.top_p < 1) | (sampling.top_k > 0)).any()):
            chosen = torch.stack(choose_tokens(logits, sampling, limits)).numpy()
        elif sampling:
            table = gumbel_table(config.vocab_size, self.device)
            noise = [each.numpy() for each in (sampling.temperature, sampling.noise_offset, table)]
        keeps = bool(config.self_conditioning_width)
        reduced = reduce.reduce_logits(logits.numpy(), chosen, *noise, keeps, thread_count())
        return torch.from_numpy(reduced if with_entropy else reduced[: Reduced.ENTROPY])

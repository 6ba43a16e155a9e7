"""Attention within each example of a batch. About three quarters of the two-copy mask is empty."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from redraft.models.config import LayerSpec, ModelConfig
from redraft.models.ops import Attend

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]  # each [examples, heads, length, head_dim]

TILE = 128
SPARSE_ABOVE = 512  # positions; a shorter example has few whole tiles to skip
SPARSE_HEAD_DIMS = range(16, 257)  # FlexAttention has no tile sizes for others


def length_multiple(length: int, config: ModelConfig, device: torch.device) -> int:
    return TILE if any(_is_sparse(length, [spec], device) for spec in config.layer_specs) else 16


def attention_for(key_ranges: Tensor, config: ModelConfig) -> Attend:
    """For every layer. See `Batch.key_ranges`."""
    windows = {spec.window for spec in config.layer_specs}
    mixes = {window: _masked_attention(key_ranges, window, config) for window in windows}
    return partial(_by_example, mixes, key_ranges.shape[1])


def _windowed(key_ranges: Tensor, window: int | None) -> Tensor:
    """[4, examples, length]: the range of clean keys that a query sees, then that of noisy ones."""
    clean_stop, noisy_first, noisy_stop = key_ranges
    if window is None:
        return torch.stack([torch.zeros_like(clean_stop), clean_stop, noisy_first, noisy_stop])
    # A block is a run of rows that see the same keys.
    opens_block = (key_ranges != key_ranges.roll(1, dims=2)).any(dim=0)
    rows = torch.arange(key_ranges.shape[2], device=key_ranges.device)
    earliest = (rows * opens_block).cummax(dim=1).values - window + 1
    # A noisy row's keys go on from the clean copy to the noisy one, over a gap that does not count.
    gap = (noisy_first - clean_stop).clamp(min=0)
    return torch.stack([earliest - gap, clean_stop, noisy_first.maximum(earliest), noisy_stop])


def _masked_attention(key_ranges: Tensor, window: int | None, config: ModelConfig) -> Mix:
    ranges, length = _windowed(key_ranges, window), key_ranges.shape[2]
    visible = _sees(ranges[:, :, None, :, None].unbind(), torch.arange(length, device=ranges.device))
    if _is_sparse(length, [spec for spec in config.layer_specs if spec.window == window], ranges.device):
        return partial(_flex(), block_mask=block_mask(key_ranges, visible, window), enable_gqa=True)
    return partial(_dense, bias=torch.where(visible, 0.0, -torch.inf).to(torch.bfloat16))


def block_mask(key_ranges: Tensor, visible: Tensor, window: int | None = None) -> BlockMask:
    """Tiles that no query sees are skipped, and those that all see need no mask."""
    tiles = visible.unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE))
    whole = tiles.all(dim=(3, 5))
    partly = tiles.any(dim=(3, 5)) & ~whole
    bounds = [each.int() for each in _windowed(key_ranges, window)]

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(dim=-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()

    def sees(example: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _sees([bound[example, query] for bound in bounds], key)

    return BlockMask.from_kv_blocks(*listed(partly), *listed(whole), TILE, sees)


def _sees(bounds: Sequence[Tensor], key: Tensor) -> Tensor:
    clean_first, clean_stop, noisy_first, noisy_stop = bounds
    return ((clean_first <= key) & (key < clean_stop)) | ((noisy_first <= key) & (key < noisy_stop))


def _is_sparse(length: int, layers: Sequence[LayerSpec], device: torch.device) -> bool:
    heads_fit = all(spec.head_dim in SPARSE_HEAD_DIMS for spec in layers)
    return device.type == "cuda" and length > SPARSE_ABOVE and heads_fit


@cache
def _flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _by_example(
    mixes: dict[int | None, Mix], examples: int, q: Tensor, k: Tensor, v: Tensor, window: int | None
) -> Tensor:
    q, k, v = (x.to(v.dtype).unflatten(0, (examples, -1)).transpose(1, 2) for x in (q, k, v))
    return mixes[window](q, k, v).transpose(1, 2).flatten(0, 1)


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    if k.shape != q.shape:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if q.is_cpu and (torch.compiler.is_compiling() or q.dtype == torch.bfloat16):
        # In bfloat16 this is twice as fast as the CPU's fused kernel.
        return ((q * q.shape[-1] ** -0.5) @ k.mT + bias).softmax(dim=-1).to(v.dtype) @ v
    return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))

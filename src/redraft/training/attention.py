"""Attention within each example of a batch. About three quarters of the two-copy mask is empty."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from redraft.models.config import ModelConfig
from redraft.models.transformer import Attend

TILE = 128
SPARSE_ABOVE = 512  # positions; a shorter example has few whole tiles to skip


def length_multiple(length: int, config: ModelConfig, device: torch.device) -> int:
    return TILE if _is_sparse(length, config, device) else 16


def attention_for(key_ranges: Tensor, config: ModelConfig) -> Attend:
    """See `Batch.key_ranges`."""
    _, examples, length = key_ranges.shape
    keys = torch.arange(length, device=key_ranges.device)
    below, first, stop = key_ranges[:, :, None, :, None]
    visible = _sees(below, first, stop, keys)
    if _is_sparse(length, config, key_ranges.device):
        mix = partial(_flex(), block_mask=block_mask(key_ranges, visible), enable_gqa=True)
    else:
        mix = partial(_dense, bias=torch.where(visible, 0.0, -torch.inf).to(torch.bfloat16))
    return partial(_by_example, mix, examples)


def block_mask(key_ranges: Tensor, visible: Tensor) -> BlockMask:
    """Tiles that no query sees are skipped, and those that all see need no mask."""
    tiles = visible.unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE))
    whole = tiles.all(dim=(3, 5))
    partly = tiles.any(dim=(3, 5)) & ~whole
    below, first, stop = (each.int() for each in key_ranges)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(dim=-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()

    def sees(example: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _sees(below[example, query], first[example, query], stop[example, query], key)

    return BlockMask.from_kv_blocks(*listed(partly), *listed(whole), TILE, sees)


def _sees(below: Tensor, first: Tensor, stop: Tensor, key: Tensor) -> Tensor:
    return (key < below) | ((first <= key) & (key < stop))


def _is_sparse(length: int, config: ModelConfig, device: torch.device) -> bool:
    return device.type == "cuda" and length > SPARSE_ABOVE and config.head_dim >= 16


@cache
def _flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _by_example(mix: Callable[..., Tensor], examples: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.to(v.dtype).unflatten(0, (examples, -1)).transpose(1, 2) for x in (q, k, v))
    return mix(q, k, v).transpose(1, 2).flatten(0, 1)


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    if k.shape != q.shape:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if q.is_cpu and (torch.compiler.is_compiling() or q.dtype == torch.bfloat16):
        # In bfloat16 this is twice as fast as the CPU's fused kernel.
        return ((q * q.shape[-1] ** -0.5) @ k.mT + bias).softmax(dim=-1).to(v.dtype) @ v
    return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))

"""The modules that hold weights. Those with `keeps_float32` do so; the rest take the model's dtype."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.kernels import reference
from redraft.kernels.quantization import KernelWeight
from redraft.models.config import MoEConfig


class Embedding(nn.Module):
    keeps_float32 = False

    def __init__(self, vocab_size: int, width: int, mask_id: int | None, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.mask_id, self.scale = mask_id, scale

    def forward(self, tokens: Tensor, beliefs: Tensor | None = None) -> Tensor:
        """Belief 1 is the token and 0 the mask. Without beliefs, every token is hard."""
        x = F.embedding(tokens, self.weight).float()
        if beliefs is not None:
            x = reference.hybrid_embedding(x, self.weight[self.mask_id].float(), beliefs)
        return x if self.scale == 1 else x * self.scale

    def expected(self, probabilities: Tensor) -> Tensor:
        """The soft embedding of each row's distribution over the vocabulary."""
        return (_as_input(probabilities, self.weight) @ self.weight).float() * self.scale


class Projection(nn.Module):
    """A linear module in any format, as the loader and the Triton kernels see it. See `LinearMethod`."""

    weight: Any  # typed by each subclass
    bias: Any
    parts: tuple[int, ...]  # the widths of the outputs that it stacks
    weight_shape: torch.Size  # unquantised
    keeps_float32 = False
    float32_output = False
    quantized = False
    rotates = False  # whether its weights expect inputs that have been through `hadamard_rotate`

    @property
    def kernel_weight(self) -> KernelWeight:
        return self.weight, None, None


class Linear(nn.Linear, Projection):
    """One or more projections of the same input, fused."""

    def __init__(self, inputs: int, *parts: int, bias: bool = False) -> None:
        super().__init__(inputs, sum(parts), bias)
        self.parts, self.weight_shape = parts, self.weight.shape

    def reset_parameters(self) -> None:
        """Weights always come from a checkpoint."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_as_input(x, self.weight), self.weight, self.bias)


class Head(Linear):
    """Gives float32 logits whatever its weights: in bfloat16 the top two often tie."""

    float32_output = True

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return super().forward(x).float()
        if x.is_cuda:
            return torch.mm(x.to(self.weight.dtype), self.weight.T, out_dtype=torch.float32)
        return torch.cat([F.linear(x, rows.float()) for rows in self.weight.split(4096)], dim=-1)


class ExpertLinear(Projection):
    def __init__(self, experts: int, inputs: int, *parts: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(experts, sum(parts), inputs)), None
        self.parts, self.weight_shape = parts, self.weight.shape

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """`x` is sorted by expert, and `counts` says how many of its rows each has."""
        x, weight = _as_input(x, self.weight), self.weight
        if x.is_cuda and x.dtype == torch.bfloat16 and not any(size % 8 for size in weight.shape[1:]):
            return F.grouped_mm(x, weight.to(x.dtype).mT, offs=counts.cumsum(0, dtype=torch.int32))
        weights = weight.unbind()  # indexing would give each expert a gradient the size of them all
        return reference.by_expert(lambda rows, expert: F.linear(rows, weights[expert]), x, counts)


def _as_input(x: Tensor, weight: Tensor) -> Tensor:
    mixed = torch.is_autocast_enabled(x.device.type) if not x.is_meta else False
    return x.to(torch.bfloat16 if mixed else weight.dtype)


class RMSNorm(nn.Module):
    keeps_float32 = True

    def __init__(self, width: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.offset = eps, offset

    @property
    def gain(self) -> Tensor:
        return self.weight + self.offset if self.offset else self.weight

    @cached_property
    def gain_array(self) -> np.ndarray:
        """For the CPU kernels, whose models are frozen."""
        return self.gain.numpy()

    def fold_offset(self) -> None:
        """Saves an addition in every forward. The weight is then no longer the checkpoint's."""
        self.weight.data, self.offset = self.gain.detach(), 0.0

    def forward(self, x: Tensor) -> Tensor:
        return reference.rms_norm(x, self.gain, self.eps)


class OutputScale(nn.Module):
    keeps_float32 = True

    def __init__(self) -> None:
        super().__init__()
        self.finished, self.open = nn.Parameter(torch.empty(1)), nn.Parameter(torch.empty(1))

    def forward(self, open_rows: Tensor | None) -> Tensor:
        return self.finished if open_rows is None else torch.where(open_rows > 0, self.open, self.finished)


class Router(nn.Module):
    expert_bias: Tensor
    keeps_float32 = True

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, width))
        if config.scoring == "sigmoid":
            self.register_buffer("expert_bias", torch.empty(config.experts))
        if config.expert_scales:
            self.expert_scales = nn.Parameter(torch.empty(config.experts))

    def logits(self, x: Tensor) -> Tensor:
        logits, scale = F.linear(x, self.weight), self.config.logit_scale
        return logits if scale == 1 else logits * scale

    def forward(self, x: Tensor, blocks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            logits = self.logits(x)
        return self.choose(logits, blocks)

    def choose(self, logits: Tensor, blocks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each position's weights and experts, both [positions, top_k]. See `Roles` for `blocks`."""
        moe = self.config
        if moe.scoring == "softmax":
            weights, experts = reference.route_softmax(logits, moe.top_k, moe.normalise)
            return weights * self.expert_scales[experts] if moe.expert_scales else weights, experts
        bias = self.expert_bias
        if moe.capacity and blocks is not None:
            bias = reference.bias_within_capacity(logits, bias, blocks, moe.capacity)
        return reference.route_sigmoid(logits, bias, moe.top_k, moe.groups, moe.top_groups, moe.scale)

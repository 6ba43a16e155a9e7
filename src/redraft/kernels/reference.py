"""Each op in plain, differentiable PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ExpertLinear = Callable[[Tensor, Tensor], Tensor]  # (rows sorted by expert, how many each has)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def hybrid_embedding(tokens: Tensor, mask: Tensor, beliefs: Tensor) -> Tensor:
    """DMax's mix of token embeddings [n, hidden] with the mask's, rescaled to the mixed norm."""
    belief = beliefs[:, None]
    mixed = belief * tokens + (1 - belief) * mask
    norm = belief * tokens.norm(dim=-1, keepdim=True) + (1 - belief) * mask.norm()
    soft = mixed * norm / (mixed.norm(dim=-1, keepdim=True) + 1e-6)
    return torch.where((belief > 0) & (belief < 1), soft, mixed)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight, eps)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * (logits / cap).tanh_()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the leading dimensions of each head, pairing halves. The first half of `sin` is negated."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([second, first], dim=-1), sin)


def glu(gate_up: Tensor, activation: str) -> Tensor:
    """A gated linear unit: SwiGLU or GeGLU."""
    gate, up = gate_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def route_softmax(logits: Tensor, top_k: int, normalise: bool = False) -> tuple[Tensor, Tensor]:
    """The top probabilities, perhaps divided by their sum."""
    weights, experts = logits.softmax(dim=-1).topk(top_k)
    return weights / weights.sum(dim=-1, keepdim=True) if normalise else weights, experts


def bias_within_capacity(logits: Tensor, bias: Tensor, blocks: Tensor, capacity: int) -> Tensor:
    """LLaDA2.2: a bias for each position, which rules out all but its block's `capacity` best experts."""
    ranks = logits.detach().sigmoid() + bias
    best = torch.full_like(ranks, -torch.inf)  # [blocks, experts], with rows to spare
    best.scatter_reduce_(0, blocks[:, None].expand_as(ranks), ranks, "amax")
    ruled_out = torch.full_like(ranks, -torch.inf).scatter_(-1, best.topk(capacity).indices, 0)
    return bias + ruled_out[blocks]


def route_sigmoid(
    logits: Tensor, bias: Tensor, top_k: int, groups: int, top_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    """LLaDA2: the bias picks groups and then experts, but the weights are unbiased."""
    scores = logits.sigmoid()
    ranks = (scores + bias).unflatten(-1, (groups, -1))
    group_ranks = ranks.topk(2).values.sum(dim=-1)
    dropped = torch.ones_like(group_ranks, dtype=torch.bool)
    dropped.scatter_(-1, group_ranks.topk(top_groups).indices, False)
    experts = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(-2).topk(top_k).indices
    weights = scores.gather(-1, experts)
    if top_k > 1:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return weights * scale, experts


def mix_experts(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    count: int,
    gate_up: ExpertLinear,
    down: ExpertLinear,
    activation: str,
) -> Tensor:
    """Sorts the tokens by expert, so that each of the `count` is read at most once."""
    chosen, order = experts.flatten().sort(stable=True)
    counts = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device)).diff()
    outputs = down(glu(gate_up(x.index_select(0, order // experts.shape[1]), counts), activation), counts)
    by_token = outputs.index_select(0, order.argsort()).unflatten(0, experts.shape)
    return (by_token * weights[..., None]).sum(dim=1)


def by_expert(linear: Callable[[Tensor, int], Tensor], x: Tensor, counts: Tensor) -> Tensor:
    touched = {expert: rows for expert, rows in enumerate(counts.tolist()) if rows}
    return torch.cat(list(map(linear, x.split(list(touched.values())), touched)))

"""A drafter's first weights, and what it borrows from its target."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.model_loader import read_tensors
from redraft.checkpoint.weights import Weights
from redraft.decoding.canvas import Ints
from redraft.models.drafter import Drafter
from redraft.models.feed_forward import MLP
from redraft.models.transformer import Layer
from redraft.training.drafter.batch import TargetParts

OUTPUT_DEVIATION = 0.02
NORMED_OUTPUT_SIZE = 0.5  # about that of the drafter's inputs


def commonest_tokens(replies: Sequence[Ints], vocab_size: int, count: int) -> Tensor:
    """In ascending order. Among equals the lower ids win, which a BPE tokenizer gives to commoner tokens."""
    answers_with = np.bincount(np.concatenate([np.unique(reply) for reply in replies]), minlength=vocab_size)
    return torch.from_numpy(np.sort(np.argsort(-answers_with, kind="stable")[:count]))


def target_parts(
    target: Checkpoint, weights: Weights, device: torch.device, dtype: torch.dtype
) -> TargetParts:
    tensors = read_tensors(
        target.config, target.family.names, weights, ["embedding.weight", "head.weight"], dtype
    )
    return TargetParts(*(tensor.to(device) for tensor in tensors))


@torch.no_grad()
def new_drafter(
    target: Checkpoint, weights: Weights, layers: Sequence[int], slots: int, vocabulary: Tensor
) -> Drafter:
    drafter = Drafter(target.config, layers, slots, len(vocabulary))
    drafter.vocabulary = vocabulary
    _copy(drafter.norm, "norm", target, weights)
    for layer, index in zip(drafter.layers, layers, strict=True):
        assert isinstance(layer, Layer)
        _copy(layer, f"layers.{index}", target, weights)
        _standardise(layer)

    half = 0.5 * torch.eye(target.config.hidden_size)
    drafter.from_target.weight.copy_(torch.cat([half, 0 * half], dim=1))
    drafter.from_guess.weight.copy_(torch.cat([half, 0 * half], dim=1))
    drafter.mask.normal_()
    for embedding in (drafter.slot_embedding, drafter.belief_embedding):
        embedding.normal_(std=0.3)
    for parameter in (drafter.readout.weight, *drafter.keep.parameters()):
        parameter.zero_()
    return drafter


def _copy(module: nn.Module, path: str, target: Checkpoint, weights: Weights) -> None:
    keys = list(module.state_dict())
    tensors = read_tensors(
        target.config, target.family.names, weights, [f"{path}.{key}" for key in keys], torch.float32
    )
    module.load_state_dict(dict(zip(keys, tensors, strict=True)))


def _standardise(layer: Layer) -> None:
    """Brings the weights to the usual scale, so that one learning rate suits every target."""
    assert isinstance(layer.mlp, MLP)
    for norm, linear in ((layer.attention_norm, layer.attention.qkv), (layer.mlp_norm, layer.mlp.gate_up)):
        linear.weight *= norm.gain
        norm.weight.fill_(1 - norm.offset)
    scale = OUTPUT_DEVIATION / layer.mlp.down.weight.std()
    layer.attention.out.weight *= scale
    layer.mlp.down.weight *= scale
    for output_norm in filter(None, (layer.attention_output_norm, layer.mlp_output_norm)):
        gain = output_norm.gain * NORMED_OUTPUT_SIZE / output_norm.gain.square().mean().sqrt()
        output_norm.weight.copy_(gain - output_norm.offset)

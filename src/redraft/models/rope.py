"""Rotary position embeddings. Layers that share a RoPE share its cosines and sines."""

import math

import torch
from torch import Tensor

from redraft.models.config import LinearStretch, ModelConfig, Rope, RopeStretch
from redraft.models.ops import Ops, Rotation


def rope_frequencies(config: ModelConfig) -> Tensor:
    """Those of each of the model's RoPEs, end to end."""
    return torch.cat([_frequencies(rope) for rope in config.rope_layers])


def layer_rotations(config: ModelConfig, frequencies: Tensor, positions: Tensor, ops: Ops) -> list[Rotation]:
    """One for each layer, from `rope_frequencies`."""
    rotations: dict[int, Rotation] = {}
    first = 0
    for rope, layers in config.rope_layers.items():
        angles = positions[:, None, None] * frequencies[first : first + rope.dim]
        rotations |= dict.fromkeys(layers, (ops.from_torch(angles.cos()), ops.from_torch(angles.sin())))
        first += rope.dim
    return [rotations[layer] for layer in range(config.layers)]


def _frequencies(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2, device="cpu") / rope.dim)
    match rope.stretch:
        case LinearStretch(factor):
            frequencies = frequencies / factor
        case RopeStretch(factor, low, high, original_context):
            turns = frequencies * original_context / (2 * math.pi)
            kept = (turns - low) / (high - low)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))
    return torch.cat([-frequencies, frequencies])  # the sign that `reference.rotate` wants on the sines

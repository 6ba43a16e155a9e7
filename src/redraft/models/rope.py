"""Rotary position embeddings. Layers that share a RoPE share its cosines and sines."""

import math

import torch
from torch import Tensor

from redraft.models.config import LinearStretch, ModelConfig, Proportional, Rope, RopeStretch, Yarn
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
        rotations |= dict.fromkeys(layers, Rotation(*map(ops.from_torch, _rotation(rope, angles, positions))))
        first += rope.dim
    return [rotations[layer] for layer in range(config.layers)]


def _rotation(rope: Rope, angles: Tensor, positions: Tensor) -> list[Tensor]:
    if not isinstance(yarn := rope.stretch, Yarn):
        return [angles.cos(), angles.sin()]
    rotation = [angles.cos() * yarn.attention_factor, angles.sin() * yarn.attention_factor]
    if yarn.llama_4_scaling_beta:
        contexts = positions[:, None, None] // yarn.original_max_position_embeddings
        rotation.append(1 + yarn.llama_4_scaling_beta * contexts.float().log1p())
    return rotation


def _frequencies(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2, device="cpu") / rope.dim)
    match rope.stretch:
        case LinearStretch(factor):
            frequencies = frequencies / factor
        case RopeStretch(factor, low, high, original_context):
            turns = frequencies * original_context / (2 * math.pi)
            kept = (turns - low) / (high - low)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))
        case Yarn() as yarn:
            frequencies = torch.lerp(frequencies, frequencies / yarn.factor, _yarn_ramp(rope, yarn))
        case Proportional(share):
            frequencies[int(share * rope.dim // 2) :] = 0
    return torch.cat([-frequencies, frequencies])  # the sign that `reference.rotate` wants on the sines


def _yarn_ramp(rope: Rope, yarn: Yarn) -> Tensor:
    """For each pair: 0 if it is left alone, and 1 if it is wholly slowed."""

    def pair_that_turns(times: float) -> float:
        wavelength = yarn.original_max_position_embeddings / times
        return rope.dim * math.log(wavelength / (2 * math.pi)) / (2 * math.log(rope.theta))

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dim - 1)
    return ((torch.arange(rope.dim // 2, device="cpu") - low) / (high - low or 1e-3)).clamp(0, 1)

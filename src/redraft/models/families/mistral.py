"""Mistral: a Llama whose attention may have a sliding window."""

from dataclasses import replace

from redraft.models.config import ModelConfig
from redraft.models.families.family import CAUSAL, Family
from redraft.models.families.standard import Json, sliding_layers, standard_shape

DEFAULT_WINDOW = 4096  # transformers', for a config without the key. Null means no window


def _shape(raw: Json) -> ModelConfig:
    config, window = standard_shape(raw), raw.get("sliding_window", DEFAULT_WINDOW)
    slides = sliding_layers(raw, default=[True] * config.layers)
    return config.with_layers(lambda index, spec: replace(spec, window=window if slides[index] else None))


FAMILY = Family(
    model_types=("mistral",), shape=_shape, traits=CAUSAL, autoregressive=True, end_of_turn="</s>"
)

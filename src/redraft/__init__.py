"""Redraft: diffusion language models with decoding that can take a token back."""

from importlib import import_module
from typing import TYPE_CHECKING

from redraft.errors import RedraftError

if TYPE_CHECKING:
    from redraft.decoding import (
        RDD,
        SPD,
        Autoregressive,
        Decoder,
        Dream,
        Edit,
        Entropy,
        EntropyBound,
        Factor,
        Hierarchical,
        Redraft,
        Reshape,
        Saber,
        Speculative,
        Threshold,
        Vanilla,
    )
    from redraft.engine.options import Options
    from redraft.engine.request import Result
    from redraft.llm import LLM

__version__ = "0.2.0"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
__all__ = [
    "LLM",
    "RDD",
    "SPD",
    "Autoregressive",
    "Decoder",
    "Dream",
    "Edit",
    "Entropy",
    "EntropyBound",
    "Factor",
    "Hierarchical",
    "Options",
    "Redraft",
    "RedraftError",
    "Reshape",
    "Result",
    "Saber",
    "Speculative",
    "Threshold",
    "Vanilla",
]


def __getattr__(name: str) -> object:
    """Imports on first use, so that `redraft --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'redraft' has no attribute {name!r}")
    return getattr(
        import_module("redraft.llm" if name in ("LLM", "Options", "Result") else "redraft.decoding"), name
    )

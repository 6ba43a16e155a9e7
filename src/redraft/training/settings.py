"""The settings that every kind of training has: the loop's and the optimizer's."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from redraft.utils.settings import check_range, check_types


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """docs/training.md explains each setting."""

    # A run may be lengthened or moved, and its model counts by content. Any other change makes another run.
    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = (
        "model",
        "revision",
        "steps",
        "output",
        "save_every",
        "device",
    )

    model: str
    revision: str | None = None
    output: str
    learning_rate: float
    steps: int | None = None
    batch_size: int = 8
    optimizer: Literal["adamw", "muon"] = "adamw"
    weight_decay: float = 0.01
    warmup: float = 0.03
    decay: float = 1.0
    clip: float = 1.0
    seed: int = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    save_every: int = 500
    device: str | None = None

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "steps batch_size save_every", 1)
        check_range(self, "learning_rate weight_decay warmup clip seed", 0)
        check_range(self, "decay", 0, 1)

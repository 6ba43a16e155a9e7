"""The settings of a run that trains a drafter."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from redraft.errors import require
from redraft.training.settings import LoopSettings
from redraft.utils.settings import check_range

OWN_PROMPTS = 8000


@dataclass(frozen=True, kw_only=True)
class DrafterRecipe(LoopSettings):
    """docs/drafting.md explains each setting."""

    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = (
        *LoopSettings.FREE_ON_RESUME,
        "epochs",
        "micro_batch_size",
        "corpus",
    )

    objective: Literal["drafter"] = "drafter"
    # The corpus
    data: str | None = None
    prompt_column: str | None = None
    own_prompts: int | None = None
    answer_tokens: int = 224
    quantize: Literal["int8", "fp8", "int4"] | None = None
    corpus: str | None = None
    # The drafter
    start_from: str | None = None
    layers: tuple[int, ...] = ()
    slots: int = 5
    vocabulary: int = 8192
    # The objective
    on_policy: float = 0.0
    focus: float = 0.4
    # Optimisation
    learning_rate: float = 3e-3
    optimizer: Literal["adamw", "muon"] = "muon"
    epochs: float = 3.0
    batch_size: int = 48
    micro_batch_size: int | None = None
    decay: float = 0.4
    save_every: int = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "own_prompts epochs focus", 0)
        check_range(self, "vocabulary micro_batch_size", 1)
        check_range(self, "answer_tokens", 2)
        check_range(self, "slots", 1, 8)
        check_range(self, "on_policy", 0, 1)
        require(self.data or self.prompts_to_write, "with no data, own_prompts must be at least 1")

    @property
    def prompts_to_write(self) -> int:
        if self.own_prompts is not None:
            return self.own_prompts
        return 0 if self.data else OWN_PROMPTS

    def target_layers(self, count: int) -> tuple[int, ...]:
        """By default the last, and the one at three quarters of the depth, where models find what to copy."""
        layers = self.layers or tuple(sorted({3 * count // 4, count - 1}))
        require(
            len(set(layers)) == len(layers) and all(0 <= layer < count for layer in layers),
            f"layers must be different layers of the model, from 0 to {count - 1}",
        )
        return layers

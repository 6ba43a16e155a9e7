"""The settings of a training run."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from redraft.errors import RedraftError, require
from redraft.settings import build, check_range, check_types

# The papers' settings, where they differ by objective.
OBJECTIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "masked": {"learning_rate": 1e-5, "mask_ratio": (0.3, 0.8), "eos_tokens": 0},
    "oput": {"learning_rate": 2e-6, "mask_ratio": (0.75, 0.75), "eos_tokens": 32},
}


@dataclass(frozen=True)
class Stage:
    """Until this step, each example draws its block size from `block_sizes`."""

    until: int
    block_sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        check_types(self)
        require(min(self.block_sizes, default=0) > 0, "a stage needs block_sizes of at least 1")


@dataclass(frozen=True)
class Recipe:
    model: str
    data: str
    output: str
    objective: Literal["masked", "oput"]
    learning_rate: float
    mask_ratio: tuple[float, ...]
    eos_tokens: int
    suffix_share: float = 0.0
    suffix_gaps: float = 0.0
    rehearse: float | None = None
    rollout: Literal["argmax", "sample"] = "argmax"
    curriculum: tuple[Stage, ...] = ()
    epochs: float = 2.0
    steps: int | None = None
    batch_size: int = 8
    max_length: int = 2048
    optimizer: Literal["adamw", "muon"] = "adamw"
    weight_decay: float = 0.01
    warmup: float = 0.03
    decay: float = 1.0
    clip: float = 1.0
    seed: int = 0
    decoder: str | None = None
    validation_data: str | None = None
    save_every: int = 500
    device: str | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "steps batch_size max_length save_every", 1)
        check_range(self, "learning_rate eos_tokens epochs weight_decay warmup clip seed", 0)
        check_range(self, "suffix_share suffix_gaps rehearse decay", 0, 1)
        require(self.rehearse is None or self.objective == "masked", "rehearse is for the masked objective")
        ratio = self.mask_ratio
        require(
            len(ratio) == 2 and 0 < ratio[0] <= ratio[1] <= 1, "mask_ratio must be [low, high] within (0, 1]"
        )

    @property
    def copies(self) -> int:
        """An example's second copy in an epoch is the one that the model's own predictions shape."""
        return 2 if self.objective == "oput" or self.rehearse is not None else 1

    def block_sizes(self, step: int) -> tuple[int, ...]:
        """Empty once the curriculum is over, and the model's own size applies."""
        return next((stage.block_sizes for stage in self.curriculum if step < stage.until), ())


def load_recipe(path: Path | None = None, **flags: Any) -> Recipe:
    """Flags win over the TOML file, and the file over the objective's defaults."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except ValueError as error:
        raise RedraftError(f"{path} is not valid TOML: {error}") from None
    values = (
        {"objective": "oput"} | values | {key: value for key, value in flags.items() if value is not None}
    )
    stages = values.get("curriculum", [])
    require(
        isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages),
        "curriculum must be a list of {until, block_sizes} tables",
    )
    values["curriculum"] = [build(Stage, stage, "curriculum key") for stage in stages]
    defaults = OBJECTIVE_DEFAULTS.get(str(values["objective"]), OBJECTIVE_DEFAULTS["oput"])
    return build(Recipe, defaults | values, "training setting")

"""The settings of a fine-tuning run, and reading them from a file and flags."""

import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from redraft.errors import RedraftError, require
from redraft.training.settings import LoopSettings
from redraft.utils.files import decode_text
from redraft.utils.settings import build, check_range, check_types

# The papers' settings, where they differ by objective.
DMAX = {"learning_rate": 2e-6, "mask_ratio": (0.75, 0.75), "eos_tokens": 32}
OBJECTIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "masked": {"learning_rate": 1e-5, "mask_ratio": (0.3, 0.8)},
    "mdlm": {"learning_rate": 1e-5, "mask_ratio": (0.001, 1.0)},
    "oput": DMAX,
    "uniform": DMAX,
    "dparallel": {
        "learning_rate": 2e-5, "mask_ratio": (0.5, 0.5), "lora_rank": 128, "epochs": 6,
        "warmup": 0, "decay": 0,
    },
    "denoise": {"learning_rate": 1.5e-4, "mask_ratio": (0.001, 1.0)},
}  # fmt: skip


@dataclass(frozen=True)
class Stage:
    """Until this step, each example draws its block size from `block_sizes`."""

    until: int
    block_sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        check_types(self)
        require(min(self.block_sizes, default=0) > 0, "a stage needs block_sizes of at least 1")


@dataclass(frozen=True, kw_only=True)
class Recipe(LoopSettings):
    """For fine-tuning a diffusion model. docs/training.md explains each setting."""

    FREE_ON_RESUME = (
        *LoopSettings.FREE_ON_RESUME, "epochs", "compile", "validation_data", "validation_count", "decoder",
        "micro_batch_size", "gradient_checkpointing", "given",
    )  # fmt: skip

    data: str
    objective: Literal["masked", "mdlm", "oput", "uniform", "dparallel", "denoise"]
    mask_ratio: tuple[float, ...]
    # Data
    prompt_column: str | None = None
    response_column: str | None = None
    max_length: int = 2048
    eos_tokens: int = 0
    canvas: int = 0
    # Noise
    attention: Literal["full", "block_causal"] | None = None
    block_size: int | None = None
    curriculum: tuple[Stage, ...] = ()
    windows: tuple[int, ...] = (1,)
    suffix_share: float = 0.0
    suffix_gaps: float = 0.0
    rehearse: float | None = None
    rollout: Literal["argmax", "sample"] = "argmax"
    focus: float = 0.0
    entropy_weight: float = 2.0
    entropy_temperature: float = 0.5
    self_conditioning: float = 0.5
    ar_loss_weight: float = 1.0
    # Optimisation
    lora_rank: int = 0
    epochs: float = 2.0
    # What does not change the weights
    decoder: str | None = None
    validation_data: str | None = None
    validation_count: int = 256
    micro_batch_size: int | None = None
    gradient_checkpointing: bool | None = None
    compile: bool = False
    given: tuple[str, ...] = ()  # the settings that the user chose, which `load_recipe` fills in

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "micro_batch_size max_length block_size validation_count", 1)
        check_range(self, "eos_tokens canvas epochs lora_rank focus entropy_weight ar_loss_weight", 0)
        check_range(self, "entropy_temperature", 0.01)
        check_range(self, "suffix_share suffix_gaps rehearse self_conditioning", 0, 1)
        require(self.rehearse is None or self.objective == "masked", "rehearse is for the masked objective")
        require(min(self.windows, default=0) > 0, "windows must list sizes of at least 1 block")
        require(self.revises or self.windows == (1,), "windows is for the oput and uniform objectives")
        ratio = self.mask_ratio
        require(
            len(ratio) == 2 and 0 < ratio[0] <= ratio[1] <= 1, "mask_ratio must be [low, high] within (0, 1]"
        )

    @property
    def revises(self) -> bool:
        """Whether unmasked positions are supervised too, which is what teaches a model to revise them."""
        return self.objective in ("oput", "uniform")

    @property
    def copies(self) -> int:
        """An example's second copy in an epoch is the one whose masks are filled in."""
        return 2 if self.revises or self.rehearse is not None else 1

    def with_objective(self, objective: str) -> "Recipe":
        """Settings that the user left alone follow the new objective."""
        usual = {
            field.name: field.default
            for field in fields(self)
            if field.name in OBJECTIVE_DEFAULTS[self.objective]
        }
        defaults: dict[str, Any] = usual | OBJECTIVE_DEFAULTS[objective] | {"objective": objective}
        return replace(self, **{key: value for key, value in defaults.items() if key not in self.given})

    def block_sizes(self, step: int) -> tuple[int, ...]:
        """Empty once the curriculum is over, and the model's own size applies."""
        return next((stage.block_sizes for stage in self.curriculum if step < stage.until), ())


def read_settings(path: Path | None = None, **flags: Any) -> dict[str, Any]:
    """Flags win over the TOML file."""
    try:
        values = tomllib.loads(decode_text(path.read_bytes(), path)) if path else {}
    except tomllib.TOMLDecodeError as error:
        raise RedraftError(f"{path} is not valid TOML: {error}") from None
    return values | {key: value for key, value in flags.items() if value is not None}


def load_recipe(path: Path | None = None, **flags: Any) -> Recipe:
    """What neither the file nor the flags set comes from the objective's defaults."""
    values = read_settings(path, **flags)
    stages = values.get("curriculum", [])
    require(
        isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages),
        "curriculum must be a list of {until, block_sizes} tables",
    )
    curriculum = [build(Stage, stage, "curriculum key") for stage in stages]
    defaults = {"objective": "oput"} | OBJECTIVE_DEFAULTS.get(str(values.get("objective")), DMAX)
    derived = {"curriculum": curriculum, "given": list(values)}
    return build(Recipe, defaults | values | derived, "training setting")

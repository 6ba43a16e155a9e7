"""What a family's file says of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from redraft.errors import RedraftError, require
from redraft.models.config import ModelConfig
from redraft.models.families.standard import STANDARD_NAMES, Json, Names, standard_shape
from redraft.utils.settings import check_range, check_types

# The traits of an autoregressive model: blocks of one, each of which predicts the next.
CAUSAL: Json = {"attention": "block_causal", "block_size": 1, "shift": True}


def off(keys: str) -> Json:
    """Switches that must be false or absent."""
    return dict.fromkeys(keys.split(), False)


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    claims: Callable[[Json], bool] = lambda raw: False  # a config that carries another family's model_type
    shape: Callable[[Json], ModelConfig] = standard_shape
    names: Names = field(default_factory=lambda: STANDARD_NAMES)
    traits: Json = field(default_factory=dict)  # ModelConfig fields that no config key states
    switches: Json = field(default_factory=dict)  # config keys, with the one value we implement
    autoregressive: bool = False  # and so without a mask token, unless its config names one

    mask_token: str | None = None  # if its tokenizer does not name it
    end_of_turn: str
    end_of_text: str | None = None  # if its configs fail to declare it, or to put it last
    template_options: Json = field(default_factory=dict)
    threshold: float = 0.9  # the authors' setting for threshold decoding
    # Their own decoder, if it is not that, from the config and generation_config.json.
    decoder: Callable[[ModelConfig, Json], str | None] = lambda config, generation: None

    # Members of a family can differ in ways that their configs do not show. See checkpoint/evidence.py.
    unstated: dict[str, str] = field(default_factory=dict)  # trait -> its choices, for asking the user
    published: dict[str, Json] = field(default_factory=dict)  # pattern of hub ids -> traits and decoder
    evidence: Callable[[Path], Json] = lambda folder: {}  # the same, from the checkpoint's other files
    evidence_files: tuple[str, ...] = ()  # patterns of those files, to download

    @property
    def safe_decoder(self) -> str:
        """For a model that has not been trained to revise."""
        return f"threshold:threshold={self.threshold}"

    def configure(self, raw: Json) -> ModelConfig:
        for key, supported in ({"hidden_act": "silu", "attention_bias": False} | self.switches).items():
            value = raw.get(key)
            require(
                value is None or value == supported,
                f"config.json sets {key}={value!r}, but only {supported!r} is supported",
            )
        traits = dict(self.traits)
        if raw.get("block_size"):
            traits["block_size"] = raw["block_size"]
        try:
            config = replace(self.shape(raw), **traits)
            _check(config)
        except KeyError as key:
            raise RedraftError(f"config.json lacks {key}; restore the published file") from None
        except (AttributeError, TypeError, ZeroDivisionError, RedraftError) as error:
            raise RedraftError(f"config.json cannot be used: {error}") from None
        return config


def _check(config: ModelConfig) -> None:
    check_types(config)
    check_range(config, "vocab_size hidden_size layers heads kv_heads head_dim context", 1)
    for spec in set(config.layer_specs):
        for part in filter(None, (spec, spec.rope, spec.rope.stretch, spec.moe)):
            check_types(part)
        check_range(spec, "window", 1)

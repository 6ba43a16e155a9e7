"""Finds a checkpoint and reads everything in it but the weights. Its code is never run."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch

from redraft.checkpoint.evidence import gather_evidence
from redraft.checkpoint.hub import Repository, cached_id
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.probe import SAMPLE_TEXT, is_small, predicts_text
from redraft.checkpoint.quantized_weights import open_weights
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.weights import INDEX_FILE, shard_names
from redraft.data.formats import HUB_ID
from redraft.errors import require
from redraft.models.config import Attention, Grid, ModelConfig
from redraft.models.families import FAMILIES, Family, Json, family_of
from redraft.quantization import stored_method
from redraft.quantization.method import LinearMethod
from redraft.quantization.unquantized import UNQUANTIZED
from redraft.utils.files import read_json

log = logging.getLogger(__name__)

ASSETS = Path(__file__).parent.parent / "assets"
EMBEDDED = ("tiny", "tiny-base")
RECORD_FILE = "redraft.json"
RECORD_VERSION = 1
RECORDED_TRAITS = ("attention", "block_size", "grid", "shift")
ESSENTIAL_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
)  # fmt: skip
# Other tools fetch these only if they read them, so a cache that they filled may lack some.
SECONDARY_FILES = (
    "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "special_tokens_map.json",
    "chat_template.json", "additional_chat_templates/tool_use.jinja",
)  # fmt: skip
DESCRIPTION_FILES = (*ESSENTIAL_FILES, *SECONDARY_FILES)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    family: Family
    config: ModelConfig
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]  # the first ends a turn; the last pads what follows it
    record: Json  # what Redraft wrote about its training, if it did
    decoder: str | None = None  # the one that it was trained for, if there is evidence of that
    repository: Repository | None = None
    stored_as: LinearMethod = UNQUANTIZED

    @property
    def default_decoder(self) -> str:
        """The fastest known to be safe."""
        return self.decoder or ("speculative" if self.config.autoregressive else self.family.safe_decoder)

    @property
    def downloaded(self) -> bool:
        return not self.repository or all((self.folder / name).exists() for name in shard_names(self.folder))

    @property
    def declared_dtype(self) -> torch.dtype:
        """For sizing weights that are not here yet. Unless the config says float32, they have 16 bits."""
        raw = read_json(self.folder / "config.json")
        declared = raw.get("dtype") or raw.get("torch_dtype")
        return torch.float32 if declared == "float32" else torch.bfloat16

    def with_weights(self) -> "Checkpoint":
        """Downloads them, unless they are here."""
        if self.repository and not self.downloaded:
            self.repository.fetch_weights(shard_names(self.folder))
        return self


def open_checkpoint(model: str | Path, with_code: bool = False, **overrides: Any) -> Checkpoint:
    return describe_checkpoint(model, with_code, **overrides).with_weights()


def describe_checkpoint(
    model: str | Path,
    with_code: bool = False,
    revision: str | None = None,
    assumed: Json | None = None,
    **overrides: Any,
) -> Checkpoint:
    """Needs no weights, so that whatever would be refused can be refused before they are downloaded.

    `model` is an embedded model's name, a folder or a hub id; `overrides` are ModelConfig traits, and
    `assumed` are traits to fall back on where the checkpoint leaves one open.
    `with_code` downloads the family's modelling code too, to be copied beside new weights.
    """
    folder, repository = _locate(model, revision, with_code)
    name = _short_name(model, folder)
    require(
        (folder / "config.json").exists(),
        f"{model} has no config.json; name a checkpoint's {'hub id' if repository else 'folder'}",
    )
    raw = read_json(folder / "config.json")
    family = family_of(raw)
    config, stored_as = family.configure(raw), stored_method(raw)

    tokenizer = Tokenizer.load(folder, **family.template_options)
    mask_id = None if config.uniform_noise else raw.get("mask_token_id")
    if mask_id is None and not family.autoregressive and not config.uniform_noise:
        mask_id = tokenizer.id_of(family.mask_token)
        mask_id = tokenizer.mask_id if mask_id is None else mask_id
        require(mask_id is not None, f"{name} declares no mask token; add mask_token_id to its config.json")

    record = _read_record(folder)
    traits = gather_evidence(folder, family, repository.id if repository else None)
    traits |= {"block_size": raw["block_size"]} if raw.get("block_size") else {}
    traits |= {key: record[key] for key in RECORDED_TRAITS if key in record}
    traits |= {key: value for key, value in overrides.items() if value is not None} | {"mask_id": mask_id}
    traits = {key: assumed[key] for key in family.unstated if assumed and assumed.get(key)} | traits
    decoder = family.decoder(config, read_json(folder / "generation_config.json"))
    evident = traits.pop("decoder", None)
    decoder = record.get("decoder") or decoder or evident
    config, stop_ids = with_traits(config, traits), _stop_ids(folder, family, tokenizer)
    checkpoint = Checkpoint(
        name, folder, family, config, tokenizer, stop_ids, record, decoder, repository, stored_as
    )
    for trait in family.unstated.keys() - traits.keys():
        _refuse_to_guess(checkpoint, trait)
    return checkpoint


def _refuse_to_guess(checkpoint: Checkpoint, trait: str) -> None:
    """Except for weights that predict nothing, such as a test's random ones, where no guess is wrong."""
    config, family = checkpoint.config, checkpoint.family
    unknown = f"nothing in {checkpoint.name} states its {trait}"
    remedy = f"set {trait} (--{trait.replace('_', '-')}): {family.unstated[trait]}"
    small = is_small(published_shapes(config, family.names))
    require(small or checkpoint.downloaded, f"{unknown}; {remedy}")
    weights, ids = open_weights(checkpoint), checkpoint.tokenizer.encode(SAMPLE_TEXT)
    if small != is_small(weights.shapes):
        return  # they are not this config's weights, which loading reports more usefully
    require(small and not predicts_text(config, family.names, weights, ids), f"{unknown}; {remedy}")
    log.warning(
        "%s, and its weights seem untrained, so %s is assumed; otherwise %s",
        unknown, getattr(config, trait), remedy,
    )  # fmt: skip


def _locate(model: str | Path, revision: str | None, with_code: bool) -> tuple[Path, Repository | None]:
    folder = ASSETS / model if model in EMBEDDED else Path(model).expanduser()
    if folder.is_dir():
        require(revision is None, f"{model} is not a hub id, so it has no revisions; leave revision unset")
        return folder, None
    require(
        isinstance(model, str) and HUB_ID.fullmatch(model),
        f"no model {str(model)!r}; give a folder, a hub id such as Zigeng/DMax-16B, tiny or tiny-base",
    )
    repository = Repository(str(model), revision)
    # The family is not known until its config is here.
    evidence = sorted({pattern for family in FAMILIES.values() for pattern in family.evidence_files})
    optional = (*SECONDARY_FILES, *evidence, *(["*.py", "*processor_config.json"] if with_code else []))
    return repository.fetch((*ESSENTIAL_FILES, RECORD_FILE, INDEX_FILE), optional), repository


def _short_name(model: str | Path, folder: Path) -> str:
    given = Path(cached_id(folder) or model).name
    return given if given not in ("", "..") else folder.resolve().name


def _read_record(folder: Path) -> Json:
    record = read_json(folder / RECORD_FILE)
    require(
        not record or record.get("format_version") == RECORD_VERSION,
        f"{folder / RECORD_FILE} has format {record.get('format_version')}; upgrade Redraft to read it",
    )
    return record


def with_traits(config: ModelConfig, traits: Json) -> ModelConfig:
    config = replace(config, **{key: value for key, value in traits.items() if value is not None})
    for key, choices in (("attention", get_args(Attention)), ("grid", get_args(Grid))):
        require(getattr(config, key) in choices, f"{key} must be one of {', '.join(choices)}")
    require(type(config.block_size) is int and config.block_size > 0, "block_size must be a positive integer")
    require(
        not config.autoregressive or (config.block_size == 1 and config.attention == "block_causal"),
        "an autoregressive model has no mask token, so leave block_size and attention unset",
    )
    require(
        not (config.causal_context or config.seeded) or config.attention == "block_causal",
        "this model's finished text never sees what follows it, so leave attention unset",
    )
    require((config.mask_id or 0) < config.vocab_size, "the mask token lies outside the model's vocabulary")
    return config


def _stop_ids(folder: Path, family: Family, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Every declared end token, in the order: end of turn, the others, end of text."""
    ids = [tokenizer.id_of(family.end_of_turn), tokenizer.id_of(tokenizer.named_tokens.get("eos_token"))]
    for file in ("generation_config.json", "config.json"):
        declared = read_json(folder / file).get("eos_token_id")
        ids += declared if isinstance(declared, list) else [declared]
    last = tokenizer.id_of(family.end_of_text)
    ids = [*(each for each in ids if each != last), last]
    stop_ids = tuple(dict.fromkeys(index for index in ids if index is not None))
    require(stop_ids, f"{folder} declares no end token; add eos_token_id to its config.json")
    return stop_ids

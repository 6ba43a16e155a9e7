"""Finds a checkpoint and reads everything in it but the weights. Its code is never run."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from redraft.errors import RedraftError, one_line, require
from redraft.files import read_json
from redraft.models.config import Attention, Grid, ModelConfig
from redraft.models.families import LLADA2, Family, Json, family_of
from redraft.models.tokenizer import Tokenizer
from redraft.models.weights import INDEX_FILE, shard_names

ASSETS = Path(__file__).parent.parent / "assets"
EMBEDDED = ("tiny", "tiny-base")
RECORD_FILE = "redraft.json"
RECORD_VERSION = 1
RECORDED_TRAITS = ("attention", "block_size", "grid", "shift")
DESCRIPTION_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json",
    "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja",
)  # fmt: skip


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    family: Family
    config: ModelConfig
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]  # the first ends a turn; the last pads what follows it
    record: Json  # what Redraft wrote about its training, if it did

    @property
    def default_decoder(self) -> str:
        """The fastest known to be safe. SPD ruins a model without OPUT, so only DMax's name earns it."""
        if "decoder" in self.record:
            return self.record["decoder"]
        if self.family is LLADA2 and re.search(
            r"(?<![a-z])dmax[-_](math[-_]|coder[-_])?16b", self.name.lower()
        ):
            return f"spd:threshold={0.65 if 'coder' in self.name.lower() else 0.5}"
        if self.family is LLADA2 and re.search(r"llada-?2\.1", self.name.lower()):
            return "edit"
        return self.family.safe_decoder


def open_checkpoint(model: str | Path, with_code: bool = False, **overrides: Any) -> Checkpoint:
    """`model` is an embedded model's name, a folder or a hub id; `overrides` are ModelConfig traits.

    `with_code` downloads the family's modelling code too, to be copied beside new weights.
    """
    folder = _locate(model, ("*.py",) if with_code else ())
    name = _short_name(model, folder)
    require((folder / "config.json").exists(), f"{folder} has no config.json; name a checkpoint's folder")
    raw = read_json(folder / "config.json")
    family = family_of(raw)
    record = _read_record(folder)
    traits = {key: record[key] for key in RECORDED_TRAITS if key in record}
    traits |= {key: value for key, value in overrides.items() if value is not None}
    config = family.configure(raw, name)

    tokenizer = Tokenizer.load(folder, **family.template_options)
    mask_id = raw.get("mask_token_id")
    if mask_id is None and not family.autoregressive:
        mask_id = tokenizer.mask_id
        require(mask_id is not None, f"{name} declares no mask token; add mask_token_id to its config.json")
    config = with_traits(config, traits | {"mask_id": mask_id})
    return Checkpoint(name, folder, family, config, tokenizer, _stop_ids(folder, family, tokenizer), record)


def _locate(model: str | Path, more_files: tuple[str, ...]) -> Path:
    if model in EMBEDDED:
        return ASSETS / model
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    require(
        isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model),
        f"no model {str(model)!r}; give a folder, a hub id such as Zigeng/DMax-16B, tiny or tiny-base",
    )
    return _download(str(model), more_files)


def _download(repository: str, more_files: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Shows only for a real download, not for a look at the cache."""

        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"delay": 2})

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(repository, allow_patterns=list(patterns), tqdm_class=LateBar))
        except Exception as error:  # the hub's HTTP client, and so its errors, change between versions
            raise RedraftError(
                f"{repository} is not a folder and cannot be downloaded ({one_line(error)}); "
                "check the name, the connection and `hf auth login`"
            ) from None

    # An unsupported model is refused before its weights are fetched.
    folder = fetch("config.json", INDEX_FILE)
    require((folder / "config.json").exists(), f"{repository} has no config.json; name a checkpoint's hub id")
    raw = read_json(folder / "config.json")
    family_of(raw).configure(raw)
    return fetch(*DESCRIPTION_FILES, *more_files, RECORD_FILE, INDEX_FILE, *shard_names(folder))


def _short_name(model: str | Path, folder: Path) -> str:
    """The model's own name only: a parent folder called DMax says nothing about what lies in it."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.split("--")[-1]
    given = Path(model).name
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
        config.mask_id is not None or (config.block_size == 1 and config.attention == "block_causal"),
        "an autoregressive model has no mask token, so leave block_size and attention unset",
    )
    require((config.mask_id or 0) < config.vocab_size, "the mask token lies outside the model's vocabulary")
    return config


def _stop_ids(folder: Path, family: Family, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Every declared end token, in the order: end of turn, the others, end of text."""
    ids = [tokenizer.id_of(family.end_of_turn), tokenizer.id_of(tokenizer.named_tokens.get("eos_token"))]
    for file in ("generation_config.json", "config.json"):
        declared = read_json(folder / file).get("eos_token_id")
        ids += declared if isinstance(declared, list) else [declared]
    if family is LLADA2:
        ids.append(tokenizer.id_of("<|endoftext|>"))  # its config names this only as padding
    stop_ids = tuple(dict.fromkeys(index for index in ids if index is not None))
    require(stop_ids, f"{folder} declares no end token; add eos_token_id to its config.json")
    return stop_ids

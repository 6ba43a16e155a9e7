"""Reads a checkpoint's tokenizer files through transformers, which knows every layout they have had."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from redraft.checkpoint.hub import cache_folder
from redraft.errors import RedraftError, one_line, require
from redraft.utils.files import read_json, write_json
from redraft.utils.identity import DIGEST_PREFIX, digest

CACHE_VERSION = 1
FILES = (
    "tokenizer*", "vocab*", "merges.txt", "*tokens*.json", "*.model", "tekken.json", "chat_template*",
    "additional_chat_templates/*",
)  # fmt: skip
CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version")


class LoadedTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]
    chat_template: str | dict[str, str] | None
    special_tokens: list[str]


def load_pretrained(folder: Path, described: dict[str, Any]) -> LoadedTokenizer:
    """`described` is the model's config.json. transformers is slow, so what it makes of the files is kept."""
    files = {path for pattern in FILES for path in folder.glob(pattern) if path.is_file()}
    contents = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    versions = CACHE_VERSION, version("transformers"), tokenizers.__version__
    key = digest([versions, contents, [described.get(each) for each in CONFIG_KEYS]])
    entry = cache_folder() / "tokenizers" / f"{key.removeprefix(DIGEST_PREFIX)}.json"
    # A cache that is damaged, full or read-only costs only time. tokenizers raises nothing narrower.
    with suppress(Exception):
        return _restored(read_json(entry))
    loaded = _through_transformers(folder, described)
    kept = {
        "backend": loaded.backend_tokenizer.to_str(),
        "splits_special": loaded.backend_tokenizer.encode_special_tokens,
        "named": {name: text for name, text in loaded.special_tokens_map.items() if isinstance(text, str)},
        "template": loaded.chat_template,
        "special": loaded.all_special_tokens,
    }
    with suppress(OSError):
        write_json(entry, kept)
    return _restored(kept)


def _restored(kept: dict[str, Any]) -> LoadedTokenizer:
    backend = tokenizers.Tokenizer.from_str(kept["backend"])
    backend.encode_special_tokens = kept["splits_special"]
    return LoadedTokenizer(backend, kept["named"], kept["template"], kept["special"])


def _through_transformers(folder: Path, described: dict[str, Any]) -> Any:
    import transformers

    whole = (folder / "tokenizer.json").exists()
    in_parts = (folder / "vocab.json").exists()
    require(
        whole or in_parts or (folder / "tokenizer.model").exists(),
        f"{folder} has no tokenizer.json, vocab.json or tokenizer.model",
    )
    settings = read_json(folder / "tokenizer_config.json")
    loader: Any = transformers.AutoTokenizer
    if "auto_map" in settings and not hasattr(transformers, str(settings.get("tokenizer_class"))):
        # A checkpoint's own code is never run. Dream's comes with no tokenizer.json, and equals Qwen2's.
        loader = transformers.Qwen2Tokenizer if in_parts and not whole else transformers.TokenizersBackend
    # These alone bear on the tokenizer's class. Reading the whole config is slow, and warns of much else.
    model_type = described.get("model_type", "")
    by_type = "tokenizer_class" not in settings and model_type in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.for_model(model_type) if by_type else transformers.PreTrainedConfig()
    config.model_type, config.tokenizer_class = model_type, described.get("tokenizer_class")
    if not by_type and not (config.tokenizer_class or settings.get("tokenizer_class")):
        loader = transformers.TokenizersBackend  # a diffusion model's type tells transformers nothing
    try:
        loaded = loader.from_pretrained(folder, config=config, trust_remote_code=False, local_files_only=True)
        backend = loaded.backend_tokenizer
    except Exception as error:  # the tokenizers library raises nothing narrower
        remedy = "download it again" if whole or in_parts else "it needs pip install sentencepiece protobuf"
        raise RedraftError(f"cannot read the tokenizer in {folder} ({one_line(error)}); {remedy}") from None
    for index, token in settings.get("added_tokens_decoder", {}).items():
        require(
            backend.token_to_id(token["content"]) == int(index),
            f"the tokenizer's files disagree on the id of {token['content']}; download them again",
        )
    return loaded

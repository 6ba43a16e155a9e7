"""Reads a checkpoint's tokenizer files through transformers, which knows every layout they have had."""

from pathlib import Path
from typing import Any

from redraft.errors import RedraftError, one_line, require
from redraft.utils.files import read_json


def load_pretrained(folder: Path, described: dict[str, Any]) -> Any:
    """`described` is the model's config.json."""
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

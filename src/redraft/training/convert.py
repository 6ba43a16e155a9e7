"""Turns an autoregressive model into a block-diffusion one that has yet to be trained."""

from pathlib import Path

import tokenizers
import torch

from redraft.checkpoint.checkpoint import RECORD_FILE, RECORD_VERSION, describe_checkpoint
from redraft.checkpoint.tokenizer import MASK_NAMES
from redraft.checkpoint.weights import StoredWeights, read_all
from redraft.checkpoint.writing import copy_description, save_weights
from redraft.errors import require
from redraft.training.source import require_unquantized
from redraft.utils.files import locked, new_folder, read_json, write_json

MASK = MASK_NAMES[0]
VOCAB_MULTIPLE = 64  # keeps the head's product aligned


def convert(model: str, output: Path, block_size: int = 32, revision: str | None = None) -> None:
    """Adds a mask token and keeps the logit shift.

    In blocks of 1 the result is the model that it was, so that is how it decodes until it has been trained.
    """
    require(block_size > 1, f"block_size must be at least 2, not {block_size}")
    source = describe_checkpoint(model, revision=revision)
    require(source.config.autoregressive, f"{source.name} is a diffusion model already; go on to train")
    require_unquantized(source)
    with locked(output), new_folder(output) as folder:
        weights = StoredWeights(source.with_weights().folder)
        copy_description(source.folder, folder)
        source.tokenizer.save_backend(folder / "tokenizer.json")
        mask_id, known = _add_mask(folder), source.config.vocab_size
        vocab_size = known if mask_id < known else (mask_id // VOCAB_MULTIPLE + 1) * VOCAB_MULTIPLE

        tensors = read_all(weights)
        for name in tensors.keys() & {
            f"{source.family.names[part][0]}.weight" for part in ("embedding", "head")
        }:
            # The mean row's logit is the mean logit, so a new token never wins.
            mean = tensors[name][: min(mask_id, known)].float().mean(dim=0).to(weights.dtype)
            tensors[name] = torch.cat([tensors[name], mean.expand(vocab_size - known, -1)])
            tensors[name][mask_id] = mean
        save_weights(tensors, folder)

        added = {"mask_token_id": mask_id, "vocab_size": vocab_size}
        write_json(folder / "config.json", read_json(folder / "config.json") | added)
        record = {"format_version": RECORD_VERSION, "block_size": 1, "training_block_size": block_size}
        write_json(folder / RECORD_FILE, record | {"converted_from": source.name})


def _add_mask(folder: Path) -> int:
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = read_json(folder / "tokenizer_config.json")
    backend.add_special_tokens([MASK])
    backend.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", settings | {"mask_token": MASK})
    return backend.get_vocab()[MASK]

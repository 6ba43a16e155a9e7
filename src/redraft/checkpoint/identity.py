"""A checkpoint's identity, by its content."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.hub import cache_folder
from redraft.checkpoint.weights import shard_names
from redraft.errors import RedraftError
from redraft.utils.files import read_json, write_json
from redraft.utils.identity import DIGEST_PREFIX, Identity, digest, settings_identity

CACHE_VERSION = 1
# A small file is as quick to read as its cached digests.
SMALLEST_CACHED_BYTES = 2**24
# File times are coarse, so a file that has just changed could change again and keep its times.
SETTLED_SECONDS = 2


def weights_digest(folder: Path) -> str:
    """Of every tensor's name, type, shape and bytes, however they are spread over files."""
    with ThreadPoolExecutor(4) as pool:
        shards = pool.map(_cached_tensor_digests, [folder / name for name in shard_names(folder)])
        return digest({name: each for shard in shards for name, each in shard.items()})


def model_identity(checkpoint: Checkpoint) -> Identity:
    """Its weights, its tokenizer, its end tokens and the traits that it runs with."""
    tokenizer = checkpoint.tokenizer
    return {
        "the weights": weights_digest(checkpoint.folder),
        "the tokenizer": digest([tokenizer.backend.get_vocab(), tokenizer.named_tokens]),
        "the chat template": digest([tokenizer.template, tokenizer.template_options]),
        "the end tokens": list(checkpoint.stop_ids),
    } | {f"the model's {name}": value for name, value in settings_identity(checkpoint.config).items()}


def _cached_tensor_digests(path: Path) -> dict[str, str]:
    """A file is read again only when the file system says that it has changed."""
    status = path.stat()
    settled = time.time() - max(status.st_ctime, status.st_mtime) > SETTLED_SECONDS
    if status.st_size < SMALLEST_CACHED_BYTES or not settled:
        return _tensor_digests(path)
    stamp = [CACHE_VERSION, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    entry = cache_folder() / (digest(path.resolve()).removeprefix(DIGEST_PREFIX) + ".json")
    # A cache that is damaged, full or read-only costs only time.
    with suppress(OSError, RedraftError):
        if (cached := read_json(entry)).get("stamp") == stamp:
            return cached["tensors"]
    tensors = _tensor_digests(path)
    with suppress(OSError):
        write_json(entry, {"stamp": stamp, "tensors": tensors})
    return tensors


def _tensor_digests(path: Path) -> dict[str, str]:
    digests = {}
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_tensor(name)
                content = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
                digests[name] = f"{tensor.dtype} {list(tensor.shape)} {content}"
    except SafetensorError as error:
        raise RedraftError(f"{path} is truncated or damaged ({error}); download it again") from None
    return digests

"""A run's identity: all that decides its results. Runs are resumed or compared only if theirs agree.

An identity maps the name of each part, as a user would say it, to a JSON value. Anything large stands there
as a digest of its content, so that renaming, moving or downloading it again changes nothing.
"""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redraft.errors import RedraftError
from redraft.files import read_json, write_json

if TYPE_CHECKING:
    from redraft.models.checkpoint import Checkpoint

Identity = dict[str, Any]

DIGEST_PREFIX = "sha256:"
CACHE_VERSION = 1
# A small file is as quick to read as its cached digests.
SMALLEST_CACHED_BYTES = 2**24
# File times are coarse, so a file that has just changed could change again and keep its times.
SETTLED_SECONDS = 2


def digest(content: object) -> str:
    """Of anything that JSON can hold. The order of a mapping's keys does not count."""
    text = json.dumps(content, sort_keys=True, default=_as_json)
    return DIGEST_PREFIX + hashlib.sha256(text.encode()).hexdigest()


def weights_digest(folder: Path) -> str:
    """Of every tensor's name, type, shape and bytes, however they are spread over files."""
    from redraft.models.weights import shard_names

    with ThreadPoolExecutor(4) as pool:
        shards = pool.map(_cached_tensor_digests, [folder / name for name in shard_names(folder)])
        return digest({name: each for shard in shards for name, each in shard.items()})


def model_identity(checkpoint: "Checkpoint") -> Identity:
    """Its weights, its tokenizer, its end tokens and the traits that it runs with."""
    tokenizer = checkpoint.tokenizer
    return {
        "the weights": weights_digest(checkpoint.folder),
        "the tokenizer": digest([tokenizer.backend.get_vocab(), tokenizer.named_tokens]),
        "the chat template": digest([tokenizer.template, tokenizer.template_options]),
        "the end tokens": list(checkpoint.stop_ids),
    } | {f"the model's {name}": value for name, value in settings_identity(checkpoint.config).items()}


def settings_identity(settings: Any, ignoring: tuple[str, ...] = ()) -> Identity:
    """A dataclass's fields. Defaults are left out, so that a new field does not disown earlier runs."""
    chosen = {
        field.name: getattr(settings, field.name)
        for field in fields(settings)
        if field.name not in ignoring
        and (field.default is MISSING or getattr(settings, field.name) != field.default)
    }
    return as_stored(chosen)


def as_stored(identity: Identity) -> Identity:
    """As it would come back from a JSON file."""
    return json.loads(json.dumps(identity, default=_as_json))


def differences(earlier: Identity, current: Identity) -> list[str]:
    """Such as ["the weights", "max_tokens (16, now 32)"]. A part that is absent equals None."""
    earlier, current = as_stored(earlier), as_stored(current)
    return [
        _describe_change(name, earlier.get(name), current.get(name))
        for name in earlier | current
        if earlier.get(name) != current.get(name)
    ]


def _describe_change(name: str, *values: object) -> str:
    before, after = ("unset" if value is None else json.dumps(value, ensure_ascii=False) for value in values)
    readable = DIGEST_PREFIX not in before + after and len(before + after) < 120
    return f"{name} ({before}, now {after})" if readable else name


def _as_json(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if is_dataclass(value) and type(value).__str__ is object.__str__:
        return settings_identity(value)
    return str(value)


def _cached_tensor_digests(path: Path) -> dict[str, str]:
    """A file is read again only when the file system says that it has changed."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    status = path.stat()
    settled = time.time() - max(status.st_ctime, status.st_mtime) > SETTLED_SECONDS
    if status.st_size < SMALLEST_CACHED_BYTES or not settled:
        return _tensor_digests(path)
    stamp = [CACHE_VERSION, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    entry = Path(HF_ASSETS_CACHE, "redraft", digest(path.resolve()).removeprefix(DIGEST_PREFIX) + ".json")
    # A cache that is damaged, full or read-only costs only time.
    with suppress(OSError, RedraftError):
        if (cached := read_json(entry)).get("stamp") == stamp:
            return cached["tensors"]
    tensors = _tensor_digests(path)
    with suppress(OSError):
        write_json(entry, {"stamp": stamp, "tensors": tensors})
    return tensors


def _tensor_digests(path: Path) -> dict[str, str]:
    import torch
    from safetensors import SafetensorError, safe_open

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

"""Downloads from the Hugging Face hub, and names what lies in a hub's cache."""

import errno
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from redraft import DEFAULT_MODEL
from redraft.data.formats import HUB_ID
from redraft.errors import RedraftError, one_line, require

log = logging.getLogger(__name__)

DEFAULT_MODEL_FILES = (
    "config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json",
)  # fmt: skip


class Repository(NamedTuple):
    id: str
    revision: str | None = None

    def fetch(self, needed: Sequence[str], optional: Sequence[str] = (), with_bar: bool = False) -> Path:
        """The folder that holds whichever of these files the repository has. Each may be a pattern.

        If the hub cannot be reached, the cache serves as long as it lacks nothing `needed`.
        """
        if self == (DEFAULT_MODEL, None) and (folder := _cached_default_model()):
            return folder
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        class NoBar(tqdm):
            def __init__(self, *args: Any, **settings: Any) -> None:
                super().__init__(*args, **settings | {"disable": True})

        def download(patterns: Sequence[str], **settings: Any) -> Path:
            settings |= {"revision": self.revision} if self.revision else {}
            return Path(snapshot_download(self.id, allow_patterns=list(patterns), **settings))

        try:
            return download([*needed, *optional], tqdm_class=tqdm if with_bar else NoBar)
        except Exception as error:  # the hub's HTTP client, and so its errors, change between versions
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            with suppress(Exception):
                return download(needed, local_files_only=True)
            raise self._explain(error) from None

    def fetch_weights(self, shards: Sequence[str]) -> None:
        log.warning("downloading the weights of %s; later runs find them in the cache", self.id)
        folder = self.fetch(shards, with_bar=True)
        if missing := [name for name in shards if not (folder / name).exists()]:
            raise RedraftError(
                f"{missing[0]} of {self.id} is not in the cache and did not download; check the connection, "
                "and that the model is published as safetensors. The embedded model tiny needs no download"
            )

    def _explain(self, error: Exception) -> RedraftError:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

        # The library wraps the hub's answer when it then fails to find the files in its cache.
        cause = error if hasattr(error, "response") else error.__cause__ or error
        if isinstance(cause, GatedRepoError):
            return RedraftError(
                f"{self.id} is gated; accept its terms at https://huggingface.co/{self.id}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(cause, RepositoryNotFoundError):
            return RedraftError(
                f"{self.id} is neither a folder nor a model that the hub shows you; "
                "check the name, and for a private model run `hf auth login`"
            )
        if isinstance(cause, RevisionNotFoundError):
            return RedraftError(f"{self.id} has no revision {self.revision!r}; name a branch, tag or commit")
        return RedraftError(
            f"{self.id} is not a folder and cannot be downloaded ({one_line(cause)}); check the name and the "
            "connection, or try the embedded model tiny (--model tiny), which needs no download"
        )


def _cached_default_model() -> Path | None:
    """The hub is not asked for a newer one, which the packaged drafter would not fit. So it starts sooner."""
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(DEFAULT_MODEL, name) for name in DEFAULT_MODEL_FILES]
    return Path(str(found[0])).parent if all(isinstance(path, str) for path in found) else None


def find_folder(name: str | Path, what: str, needed: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """A folder, or a hub id's files. The id may be followed by a folder within it, and then by @revision."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    path, _, revision = str(name).partition("@")
    parts = path.split("/")
    hub_id, within = "/".join(parts[:2]), parts[2:]
    require(
        isinstance(name, str) and HUB_ID.fullmatch(hub_id) and ".." not in within,
        f"no {what} {str(name)!r}; give a folder or a hub id",
    )
    needed, optional = (["/".join([*within, file]) for file in files] for files in (needed, optional))
    return Repository(hub_id, revision or None).fetch(needed, optional, with_bar=True).joinpath(*within)


def cache_folder() -> Path:
    """For what is derived from checkpoints. Deleting it costs only time."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "redraft")


def cached_id(folder: Path) -> str | None:
    """The hub id of a snapshot in Hugging Face's cache, which lies in models--owner--name/snapshots/."""
    kind, *names = folder.parent.parent.name.split("--", 2)
    return "/".join(names) if kind == "models" and folder.parent.name == "snapshots" else None

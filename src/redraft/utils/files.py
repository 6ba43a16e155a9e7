"""Reading text and JSON, and writing so that a crash never leaves half a result."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from redraft.errors import RedraftError, require

log = logging.getLogger(__name__)


def decode_text(content: bytes, source: object) -> str:
    """Unicode says what it is. Anything else may be Western text as Excel saves it, or is refused."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        western = from_bytes(content, cp_isolation=["cp1252"]).best()
        damaged_utf8 = not content.decode(errors="ignore").isascii()
        require(western is not None and not damaged_utf8, f"{source} is not UTF-8 text; save it as UTF-8")
        log.warning("%s is not UTF-8, so it is read as Windows-1252", source)
        text = str(western)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is an empty object."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise RedraftError(f"{path} is not valid JSON: {error}") from None
    require(isinstance(content, dict), f"{path} must hold a JSON object")
    return content


def check_output(path: Path, overwrite: bool) -> None:
    require(not path.exists() or path.is_file(), f"{path} is not a regular file; name one")
    require(overwrite or not path.exists(), f"{path} exists; choose another name or pass --overwrite")


@contextmanager
def locked(path: Path, shown_as: Path | None = None) -> Iterator[None]:
    """Refuses a second run on `path` while this one lives. The system ends the lock if the run is killed.

    To lock a folder, name a file inside it, and give the folder as `shown_as`.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"), blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise RedraftError(
            f"another run is writing {shown_as or path}; wait for it, stop it, or choose another output"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file, so there the library does it
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def claim_output(path: Path | None, overwrite: bool) -> Iterator[None]:
    """Checks that a file may be written, and keeps other runs from it. None claims nothing."""
    if path is None:
        yield
        return
    check_output(path, overwrite)
    with locked(path):
        yield


def write_json(path: Path, content: object, overwrite: bool = True) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", overwrite)


def write_text(path: Path, text: str, overwrite: bool = True) -> None:
    with replacing(path, overwrite) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yields a sibling path to write to, which takes `path`'s place once it is whole.

    Without `overwrite`, a file that has appeared at `path` since the run began is kept.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # safetensors writes files that only their owner can read
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        require(
            overwrite or not path.exists(),
            f"{path} appeared during the run, and was kept; move it or pass --overwrite, then run again",
        )
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a sibling folder to fill, which becomes `path` once it is whole."""
    empty = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    require(empty, f"{path} already holds something; choose another output")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def claim_folder(path: Path) -> Iterator[Path]:
    """`new_folder`, kept from other runs meanwhile."""
    with locked(path), new_folder(path) as draft:
        yield draft


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        shutil.copyfile(source, draft)

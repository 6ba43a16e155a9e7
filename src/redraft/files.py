"""Reading text and JSON, and writing so that a crash never leaves half a result."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redraft.errors import RedraftError, require


def decode_text(content: bytes, source: object) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise RedraftError(f"{source} is not UTF-8 text; save it as UTF-8") from None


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


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a sibling path to write to, which takes `path`'s place once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # safetensors writes files that only their owner can read
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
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


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        shutil.copyfile(source, draft)

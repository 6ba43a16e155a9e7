"""Reads records from each file format, and says where each one lies."""

import glob
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from redraft.data.tables import read_table
from redraft.errors import RedraftError, needs_extra, one_line, require
from redraft.utils.files import decode_text

Located = Iterator[tuple[str, Any]]  # such as ("line 3", its fields)
DATASET_NAME = re.compile(r"(?P<name>(?:\w:[\\/])?[^:]+)(?::(?P<config>[\w.-]*))?(?::(?P<split>.+))?")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
JSON_ADVICE = "write one JSON object a line, or end the file's name in .txt, .csv, .json or .parquet"
TEXT_ENDINGS = (".jsonl", ".ndjson", ".json", ".txt", ".csv", ".tsv", ".xml")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".lz4": "lz4"}
BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".h5": "hdf5", ".hdf5": "hdf5", ".tar": "webdataset"}
WORKBOOK_ENDINGS = (".xlsx", ".xls", ".ods", ".numbers")
ENDINGS = (*TEXT_ENDINGS, *COMPRESSIONS, *BUILDERS, *WORKBOOK_ENDINGS, ".zip")


class ArrowRecord(dict[str, Any]):
    """Arrow gives each object in a column the keys of all the others, with None for their values."""


def read_records(data: str | Path, known: Collection[str] = ()) -> Located:
    """A file, a pattern of files, or a folder or hub dataset named as NAME[:config[:split]].

    `known` are columns' names, in lower case, that tell a table's header from its title.
    """
    path = Path(data).expanduser()
    named = None if path.is_file() else DATASET_NAME.fullmatch(str(data))
    if named and (folder := Path(named["name"]).expanduser()).is_dir():
        return _folder(folder, named["config"] or None, named["split"], known)
    if named and (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207 (may be absolute)
        return _files(matches, known)
    # A mistyped path must not be sent to the hub as a name.
    local = path.parent.is_dir() or path.suffix.lower() in ENDINGS
    if named and not local and HUB_ID.fullmatch(named["name"]):
        with _datasets(data) as datasets:
            split = named["split"] or "train"
            return _arrow(datasets.load_dataset(named["name"], name=named["config"] or None, split=split))
    return _file(path, known)


def is_plain_text(data: str | Path) -> bool:
    return _ending(Path(data)) == ".txt"


def _ending(path: Path) -> str:
    """That of the file within, if this one is compressed."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _files(names: list[str], known: Collection[str]) -> Located:
    for path in map(Path, names):
        yield from ((f"{path.name}, {place}", fields) for place, fields in _file(path, known))


def _file(path: Path, known: Collection[str]) -> Located:
    ending = _ending(path)
    path.stat()  # a missing file gets the system's message
    require(ending not in WORKBOOK_ENDINGS, f"{path} is a workbook; save its sheet as CSV")
    if ending in BUILDERS:
        with _datasets(path) as datasets:
            one_file = {"data_files": glob.escape(str(path)), "split": "train", "streaming": True}
            return _arrow(datasets.load_dataset(BUILDERS[ending], **one_file))
    return _zip(path, known) if ending == ".zip" else _text(_decompressed(path), path, known)


def _text(content: bytes, path: Path, known: Collection[str]) -> Located:
    text, ending = decode_text(content, path), _ending(path)
    if ending == ".txt":
        lines = enumerate(text.split("\n"), 1)
        return ((f"line {number}", {"prompt": line}) for number, line in lines if line.strip())
    if ending in (".csv", ".tsv"):
        return read_table(text, path, known)
    return _xml(text, path) if ending == ".xml" else _json(text, path, known)


def _decompressed(path: Path) -> bytes:
    content, method = path.read_bytes(), COMPRESSIONS.get(path.suffix.lower())
    if method in ("zstd", "lz4"):
        with _datasets(path):
            return import_module("pyarrow").input_stream(str(path), compression=method).read()
    try:
        return import_module(method).decompress(content) if method else content
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError):
        raise RedraftError(f"{path} is not a whole {method} file; download it again") from None


def _zip(path: Path, known: Collection[str]) -> Located:
    try:
        with zipfile.ZipFile(path) as archive:
            # macOS adds hidden files of its own.
            names = [each for each in archive.namelist() if each[-1] != "/" and Path(each).name[0] != "."]
            readable = len(names) == 1 and Path(names[0]).suffix.lower() in TEXT_ENDINGS
            require(readable, f"{path} does not hold just one file of text; unpack it, and name what to read")
            return _text(archive.read(names[0]), path / names[0], known)
    except (zipfile.BadZipFile, RuntimeError, zlib.error) as error:
        raise RedraftError(f"cannot unpack {path} ({error}); unpack it, and name what to read") from None


def _json(text: str, path: Path, known: Collection[str]) -> Located:
    values = list(_json_values(text, path))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and (rows := _rows_within(whole, known)):
        return _numbered(rows)
    return _numbered(whole) if isinstance(whole, list) else iter(values)


def _json_values(text: str, path: Path) -> Located:
    """One after another, whether each takes one line or several."""
    decoder, content = json.JSONDecoder(), re.compile(r"[^\s\ufeff\x1a]")  # joined files keep their marks
    line, start, end = 1, 0, 0
    while found := content.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that is cut short is noticed only on the next.
            at = line if end else error.lineno
            raise RedraftError(f"{path}, line {at}: not JSON ({error.msg}); {JSON_ADVICE}") from None
        yield f"line {line}", value


def _rows_within(whole: dict[str, Any], known: Collection[str]) -> list[Any]:
    """The rows of {"data": [...]}, or of an object that holds them by column. Empty if it is one row."""
    columns = [list(each.values()) if _is_indexed(each) else each for each in whole.values()]
    lists = [each for each in columns if isinstance(each, list) and each]
    if not any(name.lower() in known for name in whole):
        tables = [
            each for each in whole.values() if isinstance(each, list) and each and isinstance(each[0], dict)
        ]
        return tables[0] if len(tables) == 1 else []
    by_column = len(lists) == len(columns) and len(set(map(len, lists))) == 1
    token_ids = all(type(cell) is int for cell in chain(*lists))
    if by_column and not token_ids and not any(isinstance(cell, dict) for cell in chain(*lists)):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*lists, strict=True)]
    return []


def _is_indexed(column: Any) -> bool:
    """pandas keeps a column as an object, by row number."""
    return isinstance(column, dict) and all(map(str.isdigit, column))


def _xml(text: str, path: Path) -> Located:
    """ASDiv's layout: a row is an element whose children hold only text."""
    try:
        elements = ElementTree.fromstring(text.lstrip()).iter()
    except ElementTree.ParseError as error:
        raise RedraftError(f"{path} is not valid XML: {error}") from None
    rows = (each for each in elements if len(each) and not any(map(len, each)))
    return _numbered([{child.tag.rpartition("}")[2]: child.text for child in row} for row in rows])


def _folder(folder: Path, config: str | None, split: str | None, known: Collection[str]) -> Located:
    """`datasets` finds the files, but does not read them: it would turn 007 into 7, and text into dates."""
    saved = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
    with _datasets(folder) as datasets:
        if saved:
            found = datasets.load_from_disk(str(folder))
            splits = found if isinstance(found, dict) else {"train": found}
        else:
            files = datasets.load_dataset_builder(str(folder), name=config).config.data_files
            splits = {str(name): paths for name, paths in files.items()}
    chosen = split or (next(iter(splits)) if len(splits) == 1 else "train")
    name, start, stop = re.fullmatch(r"(.*?)(?:\[(-?\d*):(-?\d*)\])?", chosen).groups()  # type: ignore[union-attr]
    require(
        name in splits,
        f"{folder} has the splits {', '.join(splits)}; name one, as in {folder}::{min(splits)}",
    )
    records = list(_arrow(splits[name]) if saved else _files(splits[name], known))
    return iter(records[int(start or 0) : int(stop) if stop else None])


@contextmanager
def _datasets(data: object) -> Iterator[Any]:
    with needs_extra("train"):
        import datasets

    try:
        yield datasets
    except Exception as error:  # its errors are those of the hub's client, fsspec and Arrow
        raise RedraftError(
            f"cannot read {data} ({one_line(error)}); give a file, or a dataset as owner/name:config:split"
        ) from None


def _arrow(dataset: Any) -> Located:
    return _numbered(list(map(ArrowRecord, dataset)))


def _numbered(items: list[Any]) -> Located:
    return ((f"row {number}", item) for number, item in enumerate(items, 1))

"""Reads records from each file format, and says where each one lies."""

import csv
import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from redraft.errors import RedraftError, needs_extra, one_line, require
from redraft.files import decode_text

Located = Iterator[tuple[str, Any]]  # such as ("line 3", its fields)
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]*))?(?::(?P<split>.+))?")
JSON_ADVICE = "write one JSON object a line, or end the file's name in .txt, .csv, .json or .parquet"


def read_records(data: str | Path) -> Located:
    """A file, read by its ending, or a hub dataset named as owner/name[:config[:split]]."""
    path = Path(data).expanduser()
    if path.is_dir():
        return _from_datasets(data, path=str(path), split="train")
    # A mistyped path must not be sent to the hub as a name.
    local = path.parent.is_dir() or path.suffix.lower() in READERS
    if not local and (hub := HUB_NAME.fullmatch(str(data))):
        return _from_datasets(
            data, path=hub["name"], name=hub["config"] or None, split=hub["split"] or "train"
        )
    return READERS.get(path.suffix.lower(), _json)(path)


def _text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def _lines(text: str) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _plain(path: Path) -> Located:
    return ((place, {"prompt": line}) for place, line in _lines(_text(path)))


def _json_lines(path: Path, text: str) -> Located:
    for place, line in _lines(text):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise RedraftError(f"{path}, {place}: not JSON ({error.msg}); {JSON_ADVICE}") from None


def _json(path: Path) -> Located:
    text = _text(path)
    if not text.lstrip().startswith("["):
        return _json_lines(path, text)
    try:
        return _numbered(json.loads(text))
    except json.JSONDecodeError as error:
        raise RedraftError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None


def _gzip(path: Path) -> Located:
    try:
        return _json_lines(path, decode_text(gzip.decompress(path.read_bytes()), path))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise RedraftError(f"{path} is not a whole gzip file; download it again") from None


def _table(path: Path) -> Located:
    """Every cell stays text, so that an answer of 007 or NA is not changed."""
    text = re.sub(r"\Asep=.$", "", _text(path), flags=re.MULTILINE)  # Excel's hint
    header_line = text.lstrip().partition("\n")[0]
    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=header_line.count)
    csv.field_size_limit(2**31 - 1)
    # Unless the header is spaced out too, a leading space is the user's text, such as an indent.
    spaced = f"{separator} " in header_line
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    try:
        for cells in filter(lambda cells: "".join(cells).strip(), reader):
            where = f"{path}, line {reader.line_num}"
            if not header:
                header, names = cells, [cell.strip().lower() for cell in cells if cell.strip()]
                require(len(set(names)) == len(names), f"{where}: two columns have the same name; rename one")
                continue
            require(
                len(cells) == len(header),
                f"{where}: {len(cells)} cells under {len(header)} headers; "
                f"put the headers first, and quote cells that hold {separator!r}",
            )
            yield f"line {reader.line_num}", dict(zip(header, cells, strict=True))
    except csv.Error as error:
        raise RedraftError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None


def _xml(path: Path) -> Located:
    """ASDiv's layout: a row is an element whose children hold only text."""
    try:
        elements = ElementTree.fromstring(_text(path)).iter()
    except ElementTree.ParseError as error:
        raise RedraftError(f"{path} is not valid XML: {error}") from None
    rows = (each for each in elements if len(each) and not any(map(len, each)))
    return _numbered([{child.tag: child.text for child in row} for row in rows])


def _parquet(path: Path) -> Located:
    path.stat()  # a missing file gets the system's message
    return _from_datasets(
        path, path="parquet", data_files=glob.escape(str(path)), split="train", streaming=True
    )


def _from_datasets(data: object, **source: Any) -> Located:
    with needs_extra("train"):
        import datasets

    try:
        return _numbered(list(datasets.load_dataset(**source)))
    except Exception as error:  # its errors are those of the hub's client, fsspec and Arrow
        raise RedraftError(
            f"cannot read {data} ({one_line(error)}); give a file, or a dataset as owner/name:config:split"
        ) from None


def _numbered(items: list[Any]) -> Located:
    return ((f"row {number}", item) for number, item in enumerate(items, 1))


READERS: dict[str, Callable[[Path], Located]] = {
    ".jsonl": _json, ".json": _json, ".gz": _gzip, ".txt": _plain, ".csv": _table, ".tsv": _table,
    ".parquet": _parquet, ".xml": _xml,
}  # fmt: skip

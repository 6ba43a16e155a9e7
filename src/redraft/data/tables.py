"""Reads CSV as spreadsheets save it. Every cell stays text, so that an answer of 007 or NA is not changed."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from redraft.errors import RedraftError, require

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
MOST_TITLE_ROWS = 20


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells if cell.strip()]


def read_table(text: str, source: object, known: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """`known` are names, in lower case, by which the header can be told from a title above it."""
    text = re.sub(r'\A"?sep=."?$', "", text, flags=re.MULTILINE)  # Excel's hint
    csv.field_size_limit(2**31 - 1)
    headers = {each: found for each in SEPARATORS if (found := _find_header(text, each, known))}
    if not headers:
        yield from (("", {}) for _ in _lines(text, ",", source))  # says why, unless the file is blank
        return
    separator = max(headers, key=lambda each: _likeness(headers[each], known))
    header = headers[separator]
    if len(header.cells) == 1:  # a lone column may have been saved with any separator
        separator = next((each for each in SEPARATORS if _is_one_column(text, each, header)), separator)
    # Unless the header is spaced out too, a leading space is the user's text, such as an indent.
    spaced = any(cell.startswith(" ") for cell in header.cells[1:])
    names: list[str] = []
    for line in _lines(text, separator, source, spaced):
        where = f"{source}, line {line.number}"
        if line.number < header.number:
            log.warning("%s: taken for a title, since the header is on line %d", where, header.number)
        elif not names:
            names = line.cells
            require(
                len(set(line.names)) == len(line.names),
                f"{where}: two columns have the same name; rename one",
            )
        elif line.names == header.names and len(names) > 1:  # as when files are joined end to end
            log.warning("%s: skipped, since it repeats the header", where)
        else:
            require(
                _width(line.cells) <= len(names) and len(line.cells) >= _width(names),
                f"{where}: {len(line.cells)} cells under {len(names)} headers; "
                f"give each row every cell, and quote cells that hold {separator!r}",
            )
            yield f"line {line.number}", _record(names, line.cells)


def _lines(text: str, separator: str, source: object = "", spaced: bool = False) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        yield from (Line(reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise RedraftError(f"{source}, line {reader.line_num}: {error}; check its quotes") from None


def _find_header(text: str, separator: str, known: Collection[str]) -> Line | None:
    """The first line with a known name in it, or else the first of the fullest."""
    lines: list[Line] = []
    with suppress(RedraftError):  # the separator may be the wrong one
        for line in islice(_lines(text, separator), MOST_TITLE_ROWS):
            if _likeness(line, known)[0]:
                return line
            lines.append(line)
    return max(lines, key=lambda line: len(line.names), default=None)


def _likeness(line: Line, known: Collection[str]) -> tuple[bool, int, int]:
    """Of a line to a header. One with a known name is the likelier for coming early."""
    named = any(name.strip('"') in known for name in line.names)
    return named, -line.number * named, len(line.cells)


def _is_one_column(text: str, separator: str, header: Line) -> bool:
    with suppress(RedraftError):
        return all(len(line.cells) == 1 for line in _lines(text, separator) if line.number > header.number)
    return False


def _width(cells: list[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _record(names: list[str], cells: list[str]) -> dict[str, str]:
    record: dict[str, str] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name not in record:
            record[name] = cell
        elif cell:  # under a second blank header
            record[f"column {number}"] = cell
    return record

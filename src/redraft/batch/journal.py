"""Writes a JSONL file of results so that an interrupted job loses nothing and a rerun completes it.

OUTPUT.partial opens with the job's identity. Each later line is [index, row, flagged, checksum]. The checksum
covers the identity too, so every whole line vouches for itself, whatever has become of the others.
"""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from redraft.errors import RedraftError, require
from redraft.utils.files import check_output, replacing
from redraft.utils.identity import Identity, as_stored, differences, digest

log = logging.getLogger(__name__)

JOURNAL_VERSION = 2
HEADER_START = b'{"format_version"'


class Journal:
    """Rows go to OUTPUT.partial as they finish, in any order. `finish` writes OUTPUT in the input's order.

    Hold `files.claim_output(output, overwrite)` for as long as a journal is in use.
    """

    def __init__(
        self,
        output: Path,
        identity: Identity,
        overwrite: bool = False,
        version_1_jobs: Callable[[], Iterable[object]] = tuple,
        version_1_holds: Callable[[int], bool] = lambda index: True,
    ) -> None:
        """The last two serve a file that Redraft 0.1.0 began.

        They give each way in which it may have described this job, and whether its row is still the answer.
        """
        check_output(output, overwrite)
        self.output, self.overwrite = output, overwrite
        self.path = output.with_name(output.name + ".partial")
        self.identity = {name: value for name, value in as_stored(identity).items() if value is not None}
        self._seed = zlib.crc32(digest(self.identity).encode())
        try:
            entries = self._read(version_1_jobs, version_1_holds) if self.path.exists() else []
        except RedraftError:
            if not overwrite:
                raise
            entries = []
        self.rows: dict[int, dict[str, Any] | None] = {index: row for index, row, *_ in entries}
        # Rows to report on at the end. One that is put here before it is added stays so after a crash.
        self.flagged: set[int] = {index for index, _, *rest in entries if rest and rest[0]}
        with replacing(self.path) as draft, draft.open("wb") as file:
            file.write(_line({"format_version": JOURNAL_VERSION, "identity": self.identity}))
            file.writelines(self._entry(at, row, at in self.flagged) for at, row in self.rows.items())

    def add(self, index: int, row: dict[str, Any] | None) -> None:
        """None marks an input that is done but gives no row."""
        with self.path.open("ab") as file:
            file.write(self._entry(index, row, index in self.flagged))
        self.rows[index] = row

    def finish(self) -> None:
        with replacing(self.output, self.overwrite) as draft, draft.open("wb") as file:
            file.writelines(_line(row) for _, row in sorted(self.rows.items()) if row is not None)
        self.discard()

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    def _entry(self, index: int, row: object, flagged: bool = False) -> bytes:
        return _line([index, row, flagged, zlib.crc32(_line([index, row, flagged]), self._seed)])

    def _read(
        self, version_1_jobs: Callable[[], Iterable[object]], version_1_holds: Callable[[int], bool]
    ) -> list[Any]:
        """The whole entries of this job. Refuses a file that holds another's work."""
        first, *rest = self.path.read_bytes().split(b"\n")
        lines = rest[:-1]  # a crash may have torn the last one
        header = parsed if isinstance(parsed := _parse(first), dict) else {}
        entries = {line: entry for line in lines if _is_entry(entry := _parse(line))}
        is_version_1 = header.get("format_version") == 1
        if is_version_1:
            own = entries if str(header.get("job")) in map(_version_1_digest, version_1_jobs()) else {}
        else:
            own = {line: entry for line, entry in entries.items() if line + b"\n" == self._entry(*entry[:3])}
        if not own:
            self._check_disposable(header, first, has_rows=bool(entries))
        if len(own) < len(lines):
            log.warning("%s is damaged in places; those rows will be redone", self.path)
        return [entry for entry in own.values() if not is_version_1 or version_1_holds(entry[0])]

    def _check_disposable(self, header: dict[str, Any], first_line: bytes, has_rows: bool) -> None:
        version, afresh = header.get("format_version"), "or pass --overwrite to start afresh"
        if version == 1:
            require(
                not has_rows,
                f"{self.path} is from another job: Redraft 0.1.0 began it with other rows, settings or model "
                f"files, whose path and times count; finish that job, {afresh}",
            )
        elif version == JOURNAL_VERSION:
            changed = ", ".join(differences(header.get("identity", {}), self.identity))
            require(
                not (has_rows and changed),
                f"{self.path} is from another job, which differs in {changed}; undo the change, {afresh}",
            )
        else:
            require(version is None, f"{self.path} was written by a later Redraft; upgrade, {afresh}")
            # A crash can leave a file of ours cut short, or filled with zeros.
            ours = b"\0" in first_line or HEADER_START.startswith(first_line[: len(HEADER_START)])
            require(ours and not has_rows, f"{self.path} is not from this job; move it away, {afresh}")


def _is_entry(parsed: Any) -> bool:
    return isinstance(parsed, list) and len(parsed) in (2, 4) and type(parsed[0]) is int


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode())
    except ValueError:
        return None


def _version_1_digest(job: object) -> str:
    return hashlib.sha256(json.dumps(job, default=str).encode()).hexdigest()


def _line(content: object) -> bytes:
    # A lone surrogate in a user's field goes back out as the JSON escape it came in as.
    return (json.dumps(content, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")

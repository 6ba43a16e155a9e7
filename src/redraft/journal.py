"""Writes a JSONL file of results so that an interrupted job loses nothing and a rerun completes it."""

import hashlib
import json
from pathlib import Path
from typing import Any

from redraft.errors import require
from redraft.files import check_output, replacing

JOURNAL_VERSION = 1


class Journal:
    """Rows go to OUTPUT.partial as they finish, in any order. `finish` writes OUTPUT in the input's order."""

    def __init__(self, output: Path, job: object, overwrite: bool = False) -> None:
        """`job` is whatever decides the results; a journal of another job is never resumed."""
        check_output(output, overwrite)
        self.output, self.path = output, output.with_name(output.name + ".partial")
        digest = hashlib.sha256(json.dumps(job, default=str).encode()).hexdigest()
        self._header = _line({"format_version": JOURNAL_VERSION, "job": digest})
        self.rows: dict[int, dict[str, Any] | None] = {}

        saved = self.path.read_bytes() if self.path.exists() else b""
        same_job = saved.startswith(self._header) or self._header.startswith(saved)
        require(same_job or overwrite, f"{self.path} is from another job; finish that, or pass --overwrite")
        whole = saved[: saved.rfind(b"\n") + 1] if same_job else b""  # a crash may have torn the last line
        self.rows.update(map(json.loads, whole.splitlines()[1:]))
        output.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(len(whole))
            file.write(b"" if whole else self._header)

    def add(self, index: int, row: dict[str, Any] | None) -> None:
        """None marks an input that is done but gives no row."""
        with self.path.open("ab") as file:
            file.write(_line([index, row]))
        self.rows[index] = row

    def finish(self) -> None:
        with replacing(self.output) as draft, draft.open("wb") as file:
            file.writelines(_line(row) for _, row in sorted(self.rows.items()) if row is not None)
        self.discard()

    def discard(self) -> None:
        self.path.unlink()


def _line(content: object) -> bytes:
    # A lone surrogate in a user's field goes back out as the JSON escape it came in as.
    return (json.dumps(content, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")

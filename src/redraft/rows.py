"""Users' files of prompts and examples."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redraft.errors import RedraftError, require
from redraft.files import decode_text


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    source: str  # such as "prompts.jsonl, line 3"

    def get(self, *names: str) -> Any:
        """The first of the named fields that the row has, in any letter case."""
        found = {key.strip().lower(): value for key, value in self.fields.items() if value is not None}
        return next((found[name] for name in names if name in found), None)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except RedraftError as error:
            raise RedraftError(f"{self.source}: {error}") from None

    def prompt(self) -> str | list[Any]:
        prompt = self.get("messages", "prompt", "question")
        require(isinstance(prompt, str | list), 'a row needs "prompt" (text) or "messages" (a list)')
        require(isinstance(prompt, list) or prompt.strip(), "the prompt is empty")
        return prompt

    def messages(self) -> list[Any]:
        prompt = self.prompt()
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def read_rows(path: Path) -> list[Row]:
    """A .txt file holds one prompt a line; any other file, one JSON object a line."""
    lines = decode_text(path.read_bytes(), path).split("\n")
    plain = path.suffix.lower() == ".txt"
    rows = [
        _parse(line, f"{path}, line {number}", plain) for number, line in enumerate(lines, 1) if line.strip()
    ]
    require(rows, f"{path} has no rows")
    return rows


def _parse(line: str, source: str, plain: bool) -> Row:
    advice = "write one JSON object a line, or name a file of plain prompts .txt"
    try:
        fields = {"prompt": line} if plain else json.loads(line)
    except json.JSONDecodeError as error:
        raise RedraftError(f"{source}: not JSON ({error.msg}); {advice}") from None
    if not isinstance(fields, dict):
        raise RedraftError(f"{source}: not a JSON object; {advice}")
    return Row(fields, source)

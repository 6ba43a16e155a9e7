"""Users' prompts and examples, from a file or the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from redraft.errors import RedraftError, require
from redraft.formats import JSON_ADVICE, read_records


class Columns(NamedTuple):
    """Names to read in place of the usual ones."""

    prompt: str | None = None
    response: str | None = None


USUAL_COLUMNS = Columns()


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    source: str  # such as "prompts.jsonl, line 3"
    columns: Columns = USUAL_COLUMNS

    def get(self, *names: str) -> Any:
        """The first of the named fields that the row has, in any letter case."""
        found = {key.strip().lower(): value for key, value in self.fields.items() if value is not None}
        return next((found[name.lower()] for name in names if name.lower() in found), None)

    def need(self, *names: str) -> Any:
        if (value := self.get(*names)) is None:
            wanted = " or ".join(f'"{name}"' for name in names)
            held = ", ".join(key for key, each in self.fields.items() if each is not None)
            raise RedraftError(f"a row needs {wanted}, but has only {held or 'empty fields'}")
        return value

    def text(self, *names: str) -> str:
        value = self.need(*names)
        require(type(value) in (str, int, float), f'"{names[0]}" must be text')
        require(str(value).strip(), f"the {names[0]} is empty")
        return str(value)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except RedraftError as error:
            raise RedraftError(f"{self.source}: {error}") from None

    def prompt(self) -> str | list[Any]:
        if not self.columns.prompt and isinstance(messages := self.get("messages"), list):
            return messages
        names = [self.columns.prompt] if self.columns.prompt else ["prompt", "question", "messages"]
        require(self.columns.prompt or not isinstance(self.get("messages"), str), '"messages" must be a list')
        return prompt if isinstance(prompt := self.get(*names), list) else self.text(*names)

    def messages(self) -> list[Any]:
        prompt = self.prompt()
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def question(self) -> list[Any]:
        """The conversation, less any answer that it ends with."""
        messages = self.messages()
        answered = messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"
        return messages[:-1] if answered else messages

    def is_answered(self) -> bool:
        with self.blamed():
            named = self.columns.response or self.get("response", "answer", "tests") not in (None, "")
            return bool(named) or len(self.question()) < len(self.messages())

    def response(self) -> str:
        if self.columns.response:
            return self.text(self.columns.response)
        if len(self.question()) < len(messages := self.messages()):
            return Row(messages[-1], self.source).text("content")
        return self.text("response", "answer")


def read_rows(data: str | Path, columns: Columns = USUAL_COLUMNS) -> list[Row]:
    rows = [Row(fields, f"{data}, {place}", columns) for place, fields in read_records(data)]
    require(rows, f"{data} has no rows")
    for row in rows:
        require(isinstance(row.fields, dict), f"{row.source}: not a JSON object; {JSON_ADVICE}")
    return rows

"""Users' prompts and examples, from a file or the hub. Every command reads them through here."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from redraft.data.conversations import (
    CHOICES,
    KNOWN_COLUMNS,
    PROMPT,
    RESPONSE,
    TEXT,
    Columns,
    Conversation,
    Layout,
    as_plain_text,
    as_text,
    is_blank,
    is_scalar,
    read_choices,
)
from redraft.data.formats import JSON_ADVICE, read_records
from redraft.data.messages import Message
from redraft.errors import RedraftError, require

log = logging.getLogger(__name__)

USUAL_COLUMNS = Columns()
# Nobody means these for the model, so there is no need to say that it does not see them.
BOOKKEEPING = re.compile(r"(.*[_ ])?(id|idx|uid|uuid|index)|redraft_format|unnamed: \d+")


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
        require(is_scalar(value), f'"{names[0]}" must be text')
        require(not is_blank(value), f"the {names[0]} is empty")
        return as_text(value)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except RedraftError as error:
            raise RedraftError(f"{self.source}: {error}") from None

    @cached_property
    def conversation(self) -> Conversation:
        return Layout(self.fields, self.columns).read()

    def question(self) -> list[Message]:
        """The conversation, less any answer that it ends with."""
        return self.conversation.question

    def prompt(self) -> str | list[Message]:
        """The question: as text if the row's columns make one message of it, and as messages otherwise."""
        question = self.question()
        return question if self.conversation.has_turns or len(question) > 1 else question[0]["content"]

    def token_ids(self) -> list[int] | None:
        """The prompt, if the row gives it already encoded."""
        prompt = self.get(*([self.columns.prompt] if self.columns.prompt else PROMPT))
        encoded = isinstance(prompt, list) and prompt and all(type(each) is int for each in prompt)
        return prompt if encoded else None

    def raw_prompt(self) -> str | list[Message]:
        """The question as text, unless the row itself holds messages."""
        return self.question() if self.conversation.has_turns else self.plain_prompt()

    def plain_prompt(self) -> str:
        """The question as `train` puts it to a model with no chat template."""
        return as_plain_text(self.question())

    def with_prompt(self, prompt: str | Sequence[Any]) -> "Row":
        """A row from the same place and with the same tools, which asks `prompt` and nothing else."""
        return Row({"prompt": prompt} | self.template_columns(), self.source)

    def template_columns(self) -> dict[str, Any]:
        """The columns that give another row this one's tools and other arguments for the chat template."""
        arguments = dict(self.conversation.template_arguments)
        columns = {"tools": arguments.pop("tools", None), "chat_template_kwargs": arguments}
        return {name: value for name, value in columns.items() if value}

    def choices(self) -> list[str]:
        return read_choices(self.get(*CHOICES))

    def is_answered(self) -> bool:
        with self.blamed():
            return bool(
                self.conversation.answer or self.columns.response or not is_blank(self.get("tests", "label"))
            )

    def response(self) -> str:
        """The text of the last reply."""
        if answer := self.conversation.answer:
            return Row({"response": answer[-1].get("content")}, self.source).text("response")
        if self.columns.response:
            return self.text(self.columns.response)
        require(
            self.get(*RESPONSE) is not None,
            f'a row needs "response" or "answer", but has only {", ".join(self.fields)}; '
            "name its column with --response-column",
        )
        return self.text(*RESPONSE)


def read_rows(data: str | Path, columns: Columns = USUAL_COLUMNS) -> list[Row]:
    records = read_records(data, {*KNOWN_COLUMNS, *columns.names})
    rows = [Row(fields, f"{data}, {place}", columns) for place, fields in records]
    require(rows, f"{data} has no rows")
    for row in rows:
        require(isinstance(row.fields, dict), f"{row.source}: not a JSON object; {JSON_ADVICE}")
    return rows


def read_conversations(
    data: str | Path, columns: Columns = USUAL_COLUMNS, also_used: Collection[str] = ()
) -> list[Row]:
    """`read_rows`, once `check_conversations` has passed them."""
    rows = read_rows(data, columns)
    check_conversations(rows, data, also_used)
    return rows


def check_conversations(rows: Sequence[Row], data: str | Path, also_used: Collection[str] = ()) -> None:
    """Refuses a row with no conversation in it, and names the columns that the model will not see."""
    unused: dict[str, None] = {}
    for row in rows:
        with row.blamed():
            used = {*row.conversation.used, *also_used}
        for name, value in row.fields.items():
            key = name.strip().lower()
            if name in unused or key in used or is_blank(value) or BOOKKEEPING.fullmatch(key):
                continue
            is_number = not key and str(value).isdigit()  # pandas writes its index under no name
            if not is_number and all(value != each.get("content") for each in row.conversation.messages):
                unused[name] = None
    if unused:
        log.warning(
            "%s: the model will not see %s; to include one, give a template such as --prompt-column '%s'",
            data,
            ", ".join(f'"{name}"' for name in unused),
            f"{{{next(iter(unused))}}} {{{_prompt_column(rows[0])}}}",
        )


def _prompt_column(row: Row) -> str:
    return next(
        (name for name in (*row.columns.names, *PROMPT, *TEXT) if name in row.conversation.used), "prompt"
    )

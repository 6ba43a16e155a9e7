"""Finds the conversation in a row, in any of the layouts that TRL, Axolotl and LLaMA-Factory take."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, NamedTuple

from redraft.data.formats import ArrowRecord
from redraft.data.messages import Message, read_messages, read_tools, unpacked, without_nulls
from redraft.errors import RedraftError, require

# The usual names for each part. Where a row has several, the first is taken.
MESSAGES = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "question", "instruction", "query", "problem", "input", "inputs", "article")
RESPONSE = (
    "response", "answer", "completion", "output", "chosen", "solution", "target", "targets", "summary",
    "completions", "label",
)  # fmt: skip
TEXT = ("text",)
SYSTEM = ("system", "system_prompt", "system_message")
CONTEXT = ("context", "passage", "article")
CHOICES = ("choices", "options")
KNOWN_COLUMNS = {*MESSAGES, *PROMPT, *RESPONSE, *TEXT, *SYSTEM, *CONTEXT}
PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")
PARAGRAPH = "\n\n"


class Columns(NamedTuple):
    """Names to read in place of the usual ones. Each may be a template, such as "{context} {question}"."""

    prompt: str | None = None
    response: str | None = None

    @property
    def names(self) -> list[str]:
        return [name.strip().lower() for each in self if each for name in PLACEHOLDER.findall(each) or [each]]


@dataclass(frozen=True)
class Conversation:
    question: list[Message]
    answer: list[Message]  # empty if the row has none
    template_arguments: dict[str, Any]  # tools, and whatever else the chat template is to be given
    text: str | None  # if the row is plain text, with no turns
    has_turns: bool  # whether the row came as messages, and not as columns
    used: frozenset[str]  # the columns that it came from, in lower case

    @property
    def messages(self) -> list[Message]:
        return self.question + self.answer


def as_plain_text(messages: list[Message]) -> str:
    """For a model with no chat template. Where turns alternate, a blank line tells the next to begin."""
    require(all(isinstance(message.get("content"), str) for message in messages), '"content" must be text')
    several = any(message["role"] == "assistant" for message in messages)
    return PARAGRAPH.join(message["content"] for message in messages) + PARAGRAPH * several


class Layout:
    """Reads one row, and notes which of its columns it has taken."""

    def __init__(self, fields: dict[str, Any], columns: Columns) -> None:
        given = without_nulls(fields) if isinstance(fields, ArrowRecord) else fields
        self.fields = {key.strip().lower(): value for key, value in given.items() if value is not None}
        self.held = ", ".join(key for key, value in fields.items() if value is not None) or "empty fields"
        self.names = {key.strip().lower() for key in fields}
        self.columns, self.used = columns, set(columns.names)

    def read(self) -> Conversation:
        has_turns, question, text = True, self._turns(), None
        if not question:
            is_text = not self.columns.prompt and not self._find(PROMPT) and self._find(TEXT)
            text = _prose(self._take(TEXT)) if is_text else None
            has_turns, question = False, [*self._history(), _user(text or self._prompt())]
        if question[0]["role"] != "system" and (system := self._take(SYSTEM, _is_prose)):
            question.insert(0, {"role": "system", "content": _prose(system)})

        answered = question[-1]["role"] == "assistant"
        own = [question.pop()] if answered else []
        answer = own if answered and not self.columns.response else self._answer(text is not None)
        if self._is_undesirable():
            answer = [message | {"weight": 0} for message in answer]
        arguments = self._template_arguments()
        return Conversation(
            question, answer, arguments, None if answer else text, has_turns, frozenset(self.used)
        )

    def _turns(self) -> list[Message]:
        """Empty unless the prompt is stored as messages."""
        usual = self._find(MESSAGES, _is_structured) or self._find(PROMPT) or self._find(("messages",))
        name = self.columns.names[0] if self.columns.prompt else usual
        if not name and isinstance(self.fields.get("chosen"), list):
            name = "chosen"  # a preference pair whose prompt lies within its answers
        if name is None or name not in self.fields or PLACEHOLDER.search(self.columns.prompt or ""):
            return []
        stored = self.fields[name]
        packed = name in MESSAGES and (name == "messages" or _is_structured(stored))
        if not packed and not isinstance(stored, list | dict):
            return []
        self.used.add(name)
        return read_messages(stored, name)

    def _prompt(self) -> str:
        if self.columns.prompt and PLACEHOLDER.search(self.columns.prompt):
            return self._filled(self.columns.prompt)
        asked = self._named(self.columns.prompt) if self.columns.prompt else self._take(PROMPT)
        if not self.columns.prompt and not self.names & {*PROMPT, *TEXT}:
            raise RedraftError(
                f'a row needs "prompt", "messages" or "text", but has only {self.held}; '
                "name its column with --prompt-column"
            )
        require(not is_blank(asked), "the prompt is empty")
        parts = [self._take(CONTEXT, _is_prose), asked, self._take(("input",), _is_prose)]
        prompt = PARAGRAPH.join(_prose(part) for part in parts if part is not None)
        if choices := read_choices(self.fields.get(name := self._find(CHOICES) or "")):
            self.used.add(name)
            prompt += "".join(
                f"\n{mark}. {each}" for mark, each in zip(ascii_uppercase, choices, strict=False)
            )
        return prompt

    def _history(self) -> list[Message]:
        """Alpaca's earlier turns, as pairs."""
        if not (history := unpacked(self._take(("history",), _is_structured))):
            return []
        if not isinstance(history, list) or not all(isinstance(pair, list | tuple) for pair in history):
            return read_messages(history, "history")
        require(all(len(pair) == 2 for pair in history), '"history" must hold pairs of prompt and response')
        return [message for asked, said in history for message in (_user(asked), _assistant(said))]

    def _answer(self, is_text: bool) -> list[Message]:
        """One that is blank or not text is left for those who need it to refuse."""
        named = self.columns.response
        if named and PLACEHOLDER.search(named):
            return [_assistant(self._filled(named))]
        name = self.columns.names[-1] if named else self._find(RESPONSE)
        if is_text and not named and name == "label":  # a corpus may carry labels, and still be a corpus
            return []
        stored = self._named(named) if named else self._take(RESPONSE)
        if name == "completions" and isinstance(stored, list):  # TRL's steps of one answer
            stored = "\n".join(map(str, stored))
        turns = [stored] if isinstance(stored, dict) else stored
        if isinstance(turns, list) and all(
            isinstance(each, dict) and {"role", "from"} & each.keys() for each in turns
        ):
            messages = read_messages(turns, str(name)) if turns else []
            # The prompt may be repeated before the answer.
            asked = [number for number, each in enumerate(messages, 1) if each["role"] == "user"]
            return messages[asked[0] if asked and messages[0]["role"] != "assistant" else 0 :]
        return [] if is_blank(stored) or not is_scalar(stored) else [_assistant(as_text(stored))]

    def _is_undesirable(self) -> bool:
        """KTO's rows and stepwise ones say whether their answer is a good one."""
        marks = {
            "label": "completion" in self.fields,
            "labels": "completions" in self.fields,
            "kto_tag": True,
        }
        for name in filter(marks.get, marks):
            values = value if isinstance(value := self.fields.get(name), list) else [value]
            if all(str(each).lower() in ("true", "false") for each in values):
                self.used.add(name)
                return any(str(each).lower() == "false" for each in values)
        return False

    def _template_arguments(self) -> dict[str, Any]:
        arguments = unpacked(self._take(("chat_template_kwargs",))) or {}
        require(isinstance(arguments, dict), '"chat_template_kwargs" must be a JSON object')
        stored = self._take(("tools", "functions"), _is_structured)
        return arguments | ({"tools": tools} if stored and (tools := read_tools(stored)) else {})

    def _filled(self, template: str) -> str:
        """The cells' own text is never searched for placeholders."""
        template = template.replace("\\n", "\n")  # a newline is hard to type in a shell
        return PLACEHOLDER.sub(lambda found: as_text(self._named(found[1])), template)

    def _named(self, name: str) -> Any:
        require(name.strip().lower() in self.names, f'a row needs "{name}", but has only {self.held}')
        return self.fields.get(name.strip().lower())

    def _find(self, names: tuple[str, ...], fits: Callable[[Any], bool] = lambda value: True) -> str | None:
        """A column that only shares its name with a part, and does not fit it, is left to be reported."""
        free = (name for name in names if name not in self.used and not is_blank(self.fields.get(name)))
        return next((name for name in free if fits(self.fields[name])), None)

    def _take(self, names: tuple[str, ...], fits: Callable[[Any], bool] = lambda value: True) -> Any:
        if name := self._find(names, fits):
            self.used.add(name)
        return self.fields[name] if name else None


def _is_prose(value: Any) -> bool:
    return all(map(is_scalar, value if isinstance(value, list) else [value]))


def _prose(value: Any) -> str:
    require(_is_prose(value), "the prompt must be text or messages")
    return PARAGRAPH.join(map(as_text, value if isinstance(value, list) else [value]))


def _is_structured(value: Any) -> bool:
    """Whether it holds nothing but lists or objects, as turns and tools do."""
    items = whole if isinstance(whole := unpacked(value), list) else [whole]
    return all(isinstance(unpacked(item), list | tuple | dict) for item in items)


def read_choices(stored: Any) -> list[str]:
    """A multiple-choice question's options, as a list, by letter, or as ARC has them. Empty for all else."""
    choices = unpacked(stored)
    if isinstance(choices, dict):
        lettered = "".join(map(str, choices)).upper() == ascii_uppercase[: len(choices)]
        choices = list(choices.values()) if lettered else choices.get("text")
    fits = isinstance(choices, list) and len(choices) <= len(ascii_uppercase) and all(map(is_scalar, choices))
    return list(map(str, choices)) if fits else []


def as_text(value: Any) -> str:
    """Whatever is not text already is written as JSON writes it."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def is_blank(value: Any) -> bool:
    return (
        value is None or value != value or value in ([], {}) or (isinstance(value, str) and not value.strip())
    )


def is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict | bytes | None)


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}

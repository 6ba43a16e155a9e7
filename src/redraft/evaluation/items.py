"""One row of each benchmark, as a question and a way to grade answers to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from threading import Event
from typing import Any

from redraft.data.rows import Row
from redraft.errors import require
from redraft.evaluation.answer_column import choose_grader
from redraft.evaluation.answers import last_box
from redraft.evaluation.graders import Code, Grader, Math, Number, Verdict
from redraft.evaluation.programs import Tests


@dataclass(frozen=True)
class Item:
    question: str | list[Any]  # text for the task's template, or a user's own conversation
    solution: str  # shown when the item serves as a worked example
    answer: str  # what is expected; for code, its tests
    grader: Grader = field(default_factory=Number, compare=False)

    def verdict(self, text: str, cancelled: Event | None = None) -> Verdict:
        reply = _without_reasoning(text)
        if isinstance(self.grader, Code):
            return self.grader.run(reply, cancelled)
        asked = self.question if isinstance(self.question, str) else str(self.question[-1].get("content"))
        return self.grader.grade(reply, self.answer, asked)

    def answered_by(self, text: str) -> bool:
        return self.verdict(text).correct


def gsm8k(row: Row) -> Item:
    solution = re.sub(r"<<.*?>>", "", row.text("answer"))  # the calculator's notes
    require("####" in solution, "a GSM8K answer ends in #### and a number")
    return Item(row.text("question"), solution, solution.rpartition("####")[2].strip())


def math(row: Row) -> Item:
    solution = row.text("solution")
    answer = row.get("answer") or last_box(solution)
    require(answer is not None, r"the solution has no \boxed{} answer")
    return Item(row.text("problem"), solution, str(answer), Math())


def asdiv(row: Row) -> Item:
    answer = re.sub(r"(?<=\w) *\([^()]*\)", "", row.text("answer")).strip()  # units, but not -(1/3)
    grader = Number() if re.search(r"\d", answer) else choose_grader([answer])  # names, and yes or no
    return Item(f"{row.text('body')} {row.text('question')}", f"The answer is {answer}.", answer, grader)


def humaneval(row: Row) -> Item:
    prompt = row.text("prompt")
    tests = Tests(f"{row.text('test')}\ncheck({row.text('entry_point')})", opening=prompt)
    return Item(prompt, row.get("canonical_solution") or "", tests.checks, Code(tests))


def mbpp(row: Row) -> Item:
    checks = _lines(row.need("test_list"))
    setup = _lines(row.get("test_imports", "test_setup_code") or "") + "\nimport sys"  # one task forgets it
    question = f"{row.text('prompt', 'text')} Your code should pass these tests:\n\n{checks}"
    return Item(question, row.text("code"), checks, Code(Tests(checks, setup)))


def own(row: Row) -> Item:
    """A user's row, as if it were the whole file."""
    return AnswerColumn([row]).item(row)


def word_problem(row: Row) -> Item:
    return AnswerColumn([row], "number").item(row)


class AnswerColumn:
    """A user's rows, with the one grader that fits their answers. A row with tests is graded by those."""

    def __init__(self, rows: Sequence[Row], grader: str | None = None) -> None:
        keyed = [row for row in rows if row.is_answered() and not row.get("tests")]
        require(keyed or grader in (None, "code"), "rows with tests are graded as code; leave out --grader")
        self.first_index = _first_index(keyed)
        self.grader = choose_grader([self._solution(row) for row in keyed], grader) if keyed else Number()

    def item(self, row: Row) -> Item:
        question = row.prompt() if isinstance(row.prompt(), str) else row.question()
        if tests := row.get("tests"):
            return Item(
                question, row.get("response", "answer") or "", _lines(tests), Code(Tests(_lines(tests)))
            )
        solution = self._solution(row)
        return Item(question, solution, self.grader.expected(solution), self.grader)

    def _solution(self, row: Row) -> str:
        """The options of a row are asked with letters, so an answer that names one becomes its letter."""
        answer, choices = _answer(row), [each.strip() for each in row.choices()]
        if self.first_index is not None and answer.isdecimal():
            return ascii_uppercase[int(answer) - self.first_index]
        return ascii_uppercase[choices.index(answer)] if answer in choices[:26] else answer


def _answer(row: Row) -> str:
    return _without_reasoning(row.response()).strip()


def _without_reasoning(text: str) -> str:
    """What a model only considered is not its answer, even if it was cut off before it gave one."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _first_index(rows: Sequence[Row]) -> int | None:
    """0 or 1, if the answers give the place of the right option, as MMLU's do."""
    answers = []
    for row in rows:
        with row.blamed():
            answers.append((_answer(row), row.choices()))
    numbered = all(answer.isdecimal() and 0 < len(choices) <= 26 for answer, choices in answers)
    if not numbered or all(answer in choices for answer, choices in answers):
        return None
    fitting = [
        first
        for first in (0, 1)
        if all(0 <= int(answer) - first < len(choices) for answer, choices in answers)
    ]
    require(len(fitting) == 1, "the answers do not show whether options count from 0 or 1; give letters")
    return fitting[0]


def _lines(code: object) -> str:
    lines = code if isinstance(code, list) else [code]
    require(all(isinstance(line, str) for line in lines), "tests must be Python code, or a list of lines")
    return "\n".join(map(str, lines))

"""One row of each benchmark, as a question and a way to grade answers to it."""

import re
from dataclasses import dataclass

from redraft.errors import require
from redraft.evaluation.answers import final_answer, last_box, marked_answer, same_answer, same_mathematics
from redraft.evaluation.programs import Tests
from redraft.rows import Row


@dataclass(frozen=True)
class Item:
    question: str | list[object]  # text for the task's template, or a user's own conversation
    solution: str  # shown when the item serves as a worked example
    answer: str | Tests
    symbolic: bool = False

    def answered_by(self, text: str) -> bool:
        if isinstance(self.answer, Tests):
            return self.answer.passed_by(text)
        return (same_mathematics if self.symbolic else same_answer)(final_answer(text), self.answer)


def gsm8k(row: Row) -> Item:
    solution = re.sub(r"<<.*?>>", "", row.text("answer"))  # the calculator's notes
    require("####" in solution, "a GSM8K answer ends in #### and a number")
    return Item(row.text("question"), solution, solution.rpartition("####")[2].strip())


def math(row: Row) -> Item:
    solution = row.text("solution")
    answer = row.get("answer") or last_box(solution)
    require(answer is not None, r"the solution has no \boxed{} answer")
    return Item(row.text("problem"), solution, str(answer), symbolic=True)


def asdiv(row: Row) -> Item:
    answer = re.sub(r"(?<=\w) *\([^()]*\)", "", row.text("answer")).strip()  # units, but not -(1/3)
    return Item(f"{row.text('body')} {row.text('question')}", f"The answer is {answer}.", answer)


def humaneval(row: Row) -> Item:
    prompt = row.text("prompt")
    tests = Tests(f"{row.text('test')}\ncheck({row.text('entry_point')})", opening=prompt)
    return Item(prompt, row.get("canonical_solution") or "", tests)


def mbpp(row: Row) -> Item:
    checks = _lines(row.need("test_list"))
    setup = _lines(row.get("test_imports", "test_setup_code") or "") + "\nimport sys"  # one task forgets it
    question = f"{row.text('prompt', 'text')} Your code should pass these tests:\n\n{checks}"
    return Item(question, row.text("code"), Tests(checks, setup))


def own(row: Row) -> Item:
    """An answer may be bare, or a whole solution that ends in one. Code is graded by the row's tests."""
    messages = row.question()
    question = row.prompt() if isinstance(row.prompt(), str) else messages
    if tests := row.get("tests"):
        return Item(question, row.get("response", "answer") or "", Tests(_lines(tests)))
    solution = row.response().strip()
    worked = "\n" in solution or (re.search(r"\d", solution) and len(solution.split()) > 5)
    answer = marked_answer(solution) or (final_answer(solution) if worked else solution.removesuffix("."))
    require(answer, 'the answer is code, so the row needs "tests"')
    return Item(question, solution, re.sub(r"^(-?[\d,.]*\d)(?:%| [^\W\d]{3,})$", r"\1", str(answer)))


def _lines(code: object) -> str:
    lines = code if isinstance(code, list) else [code]
    require(all(isinstance(line, str) for line in lines), "tests must be Python code, or a list of lines")
    return "\n".join(map(str, lines))

"""The benchmarks: where their data lies, and how each paper asks their questions."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

from redraft.data.rows import Columns, Row, read_conversations, read_rows
from redraft.errors import require
from redraft.evaluation import items, word_problems
from redraft.evaluation.graders import Code
from redraft.evaluation.items import Item
from redraft.utils.settings import check_range, check_types, require_known

GENERATED_PROBLEMS = 1000
MAX_TOKENS = {"dmax": 2048, "rdd": 256}  # each paper gives every benchmark the same


class Style(NamedTuple):
    ask: str = "{}"
    shots: int = 0
    shown: str = "\n{}\n\n"  # a worked example's solution, after its question
    stops: tuple[str, ...] = ()
    raw_stops: tuple[str, ...] = ()  # only without a chat template, where the model continues the prompt


class Questions(NamedTuple):
    rows: list[Row]  # whose prompts are ready to send
    items: list[Item]  # which grade them


class Task(NamedTuple):
    item: Callable[[Row], Item]
    dmax: Style = Style()
    rdd: Style = Style()  # its paper gives the shots; the wording is lm-evaluation-harness's
    hub: tuple[str, ...] = ()
    hub_shots: str | None = None


STEP_BY_STEP = Style("Question: {}\nLet's think step by step\nAnswer:", shown=" {}\n\n")
QUESTION = Style("Question: {}\nAnswer:", 5, " {}\n\n", ("Question:",))
BOXED = Style("{}\nLet's think step by step, and put your final answer within \\boxed{}.")
MINERVA = Style("Problem:\n{}\n\nSolution:", 4, " {}\n\n", ("Problem:",))
ENCLOSE = "Please enclose your code within delimiters as follows:\n```python\n# YOUR CODE HERE\n```\n\n"
EXPERT = "You are an expert Python programmer, and here is your task: {}"
SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n"
MATH = "EleutherAI/hendrycks_math"
SUBJECTS = (
    "algebra counting_and_probability geometry intermediate_algebra number_theory prealgebra precalculus"
)

TASKS = {
    "gsm8k": Task(
        items.gsm8k, STEP_BY_STEP, QUESTION, ("openai/gsm8k:main:test",), "openai/gsm8k:main:train"
    ),
    "math": Task(
        items.math,
        BOXED,
        MINERVA,
        tuple(f"{MATH}:{each}:test" for each in SUBJECTS.split()),
        f"{MATH}:algebra:train",
    ),
    "math500": Task(items.math, BOXED, MINERVA, ("HuggingFaceH4/MATH-500::test",), f"{MATH}:algebra:train"),
    "minerva-algebra": Task(items.math, BOXED, MINERVA, (f"{MATH}:algebra:test",), f"{MATH}:algebra:train"),
    "asdiv": Task(items.asdiv, STEP_BY_STEP, QUESTION._replace(shots=0), ("EleutherAI/asdiv::validation",)),
    "humaneval": Task(
        items.humaneval,
        Style(SOLVE + "```python\n{}\n```\n\n" + ENCLOSE),
        Style(raw_stops=("\nclass", "\ndef", "\n#", "\nif", "\nprint")),
        ("openai/openai_humaneval::test",),
    ),
    "mbpp": Task(
        items.mbpp,
        Style(f"{EXPERT}\n\n{ENCLOSE}", shown="```python\n{}\n```\n\n"),
        Style(f"{EXPERT}\n[BEGIN]\n", 3, "{}\n[DONE]\n\n", ("[DONE]",)),
        ("google-research-datasets/mbpp:sanitized:prompt+test+validation+train",),
    ),
    "words": Task(items.word_problem),
    "own": Task(items.own),
}


@dataclass(frozen=True)
class EvalConfig:
    """Which questions are asked, and how."""

    task: str
    data: str | None = None
    style: Literal["dmax", "rdd"] = "dmax"
    shots: int | None = None
    shots_data: str | None = None
    limit: int | None = None
    raw: bool = False
    prompt_column: str | None = None
    response_column: str | None = None
    run_code: bool = False
    grader: str | None = None

    def __post_init__(self) -> None:
        check_types(self)
        require_known(self.task, TASKS, "task")
        require(self.data or self.task != "own", "name your questions with --data")
        require(
            not self.grader or self.task == "own",
            f"{self.task} has its own grader; --grader is for your own questions",
        )
        check_range(self, "shots", 0)
        check_range(self, "limit", 1)

    @property
    def wording(self) -> Style:
        style: Style = getattr(TASKS[self.task], self.style)
        style = style if self.shots is None else style._replace(shots=self.shots)
        if self.raw and style.shots and style.ask.startswith("{}") and not style.raw_stops:
            style = style._replace(ask=QUESTION.ask.replace("{}", style.ask), shown=QUESTION.shown)
        # A model that continues a pattern goes on to invent the next question, and to answer that.
        next_question = style.ask.partition("{}")[0].partition("\n")[0].strip()
        if next_question and (self.raw or style.shots) and not style.stops:
            style = style._replace(stops=(f"\n{next_question}",))
        return style._replace(stops=style.stops + style.raw_stops * self.raw)

    @property
    def max_tokens(self) -> int | None:
        """The paper's limit. None leaves it to the model, on questions that are no paper's."""
        return MAX_TOKENS[self.style] if self.style == "rdd" or TASKS[self.task].hub else None

    def questions(self, rows: list[Row] | None = None) -> Questions:
        """`rows` saves reading them again. With no other source of worked examples, the first rows serve, and
        are then not scored.
        """
        task, style, rows = TASKS[self.task], self.wording, rows or self.rows()
        source = self.shots_data or (None if self.data else task.hub_shots)
        examples = (self._read(source) if source and style.shots else rows)[: style.shots]
        # Rows beyond the limit count too, so that the limit does not change the grader.
        item_of = items.AnswerColumn(rows, self.grader).item if self.task == "own" else task.item
        rows = rows[0 if source else style.shots :][: self.limit]
        require(rows and len(examples) == style.shots, f"there are too few rows for {style.shots} shots")
        preamble = "".join(
            _fill(style.ask, _last_question(each.question)) + _fill(style.shown, each.solution)
            for each in _items(examples, item_of)
        )
        graded = _items(rows, item_of)
        if any(isinstance(item.grader, Code) for item in graded):
            require(os.name == "posix", "limits on the model's code need Linux or macOS; on Windows, use WSL")
            require(
                self.run_code,
                "this task runs the model's code on your machine; "
                "read docs/evaluation.md, then pass --run-code",
            )
        as_text = self.raw and self.task == "own"  # a system column then joins the prompt
        prompts = (
            _prompt(row.raw_prompt() if as_text else item.question, preamble, style)
            for row, item in zip(rows, graded, strict=True)
        )
        return Questions([row.with_prompt(prompt) for row, prompt in zip(rows, prompts, strict=True)], graded)

    def rows(self) -> list[Row]:
        if self.data or self.task != "words":
            return [
                row
                for data in ([self.data] if self.data else TASKS[self.task].hub)
                for row in self._read(data)
            ]
        problems = islice(
            word_problems.problems("test"), (self.limit or GENERATED_PROBLEMS) + self.wording.shots
        )
        return [
            Row({"prompt": each.question, "response": each.solution}, f"problem {n}")
            for n, each in enumerate(problems, 1)
        ]

    def _read(self, data: str) -> list[Row]:
        columns = Columns(self.prompt_column, self.response_column)
        if self.task == "own":
            return read_conversations(data, columns, also_used=("tests",))
        return read_rows(data, columns)


def _items(rows: list[Row], item_of: Callable[[Row], Item]) -> list[Item]:
    graded = []
    for row in rows:
        with row.blamed():
            graded.append(item_of(row))
    return graded


def _prompt(question: str | list[Any], preamble: str, style: Style) -> str | list[Any]:
    """In a conversation, the worked examples and the wording go into the last message."""
    if isinstance(question, str):
        return preamble + _fill(style.ask, question)
    if not preamble:
        return question
    return [*question[:-1], question[-1] | {"content": _prompt(_last_question(question), preamble, style)}]


def _last_question(question: str | list[Any]) -> str:
    text = question if isinstance(question, str) else question[-1].get("content")
    require(isinstance(text, str), "shots need questions that are plain text")
    return str(text)


def _fill(template: str, text: str) -> str:
    return template.replace("{}", text, 1)

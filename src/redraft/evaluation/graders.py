"""The named graders. Each takes one answer out of a model's text, and compares it with the expected one."""

import json
import pkgutil
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import ClassVar, NamedTuple

from redraft.errors import RedraftError, one_line, require
from redraft.evaluation import answers, phrases
from redraft.evaluation.programs import FENCE, Tests

NUMBER_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
).split()
OPTION = re.compile(r"\(?([A-Ja-j])(?:[).:]?|\) +\S.*|[.:] +\S\w.*)")  # B, (b), or B) Paris
LEAST_OVERLAP = 0.5


class Verdict(NamedTuple):
    extracted: str | None
    correct: bool


class Grader:
    name: str
    rule: ClassVar[str]  # how it grades, as the results tell their reader
    labels: tuple[str, ...] = ()  # the possible answers, if there are only a few

    def expected(self, solution: str) -> str:
        """The answer that a cell of the answer column gives, which may be a whole worked solution."""
        return answers.marked_answer(solution) or solution

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        raise NotImplementedError


class Number(Grader):
    name = "number"
    rule = 'the last box, else what follows "the answer is" or ####, else the last number, compared by value'

    def expected(self, solution: str) -> str:
        number = answers.lone_number(answers.final_answer(solution) or "")
        require(number, f"the answer {solution[:40]!r} is not a number; choose another --grader")
        return str(number)

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        given = answers.final_answer(text) or ""
        if re.fullmatch(answers.NUMBER, expected):  # a few of ASDiv's answers are times or lists
            given = answers.lone_number(given) or _spelled_number(given) or given
        return Verdict(given or None, answers.same_answer(given, expected))


def _spelled_number(answer: str) -> str | None:
    said = phrases.bare_words(answer)
    spelled = [word for word in said if word in NUMBER_WORDS]
    pronoun = spelled == ["one"] and len(said) > 1  # as in "which one"
    larger = re.search(r"\d|hundred|thousand|illion|(?:thir|for|fif|six|seven|eigh|nine)ty", answer.lower())
    return str(NUMBER_WORDS.index(spelled[0])) if len(spelled) == 1 and not pronoun and not larger else None


class Math(Grader):
    name = "math"
    rule = "the last box or marked answer, compared as mathematics by math-verify"

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        given = answers.marked_answer(text) or _closing_formula(text) or answers.final_answer(text)
        return Verdict(given, answers.same_mathematics(given, expected))


def _closing_formula(text: str) -> str | None:
    if closing := re.search(r"(?:\$([^$]+)\$+|\\[(\[]((?:(?!\\[(\[]).)+)\\[)\]])[\s.]*\Z", text, re.DOTALL):
        return (closing[1] or closing[2]).strip()
    is_prose = re.search(r"(?<![\\a-z])[a-z]{2,}", text.lower())
    return None if is_prose else text.strip()


@dataclass(frozen=True)
class Choice(Grader):
    name = "choice"
    rule = "the one option that the text picks, by its letter or else by its words"
    labels: tuple[str, ...] = tuple("ABCD")

    def expected(self, solution: str) -> str:
        option = OPTION.fullmatch(super().expected(solution))
        require(option, f"the answer {solution[:40]!r} is not an option's letter; choose another --grader")
        return option[1].upper() if option else ""

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        marked = answers.marked_answer(text) or ""
        picked = _letter(marked) or _letter(text) or _option_named(marked or text, question)
        return Verdict(picked, picked == expected)


def _letter(text: str) -> str | None:
    text = re.sub(r"[*$]|\\text\w*|[{}]", "", text).strip()
    stated = re.findall(
        r"(?i:(?:correct|right|best) (?:option|choice|one) is|choose|pick|select):?\s+(?i:option )?"
        r"\(?([A-J])\b(?!\)? or )|\b([A-J])\)? is (?:the )?(?:correct|right|best)",
        text,
    )
    if stated:
        return "".join(stated[-1])
    listed = re.findall(r"^\(?([A-Ja-j])(?:[).:](?!\w)|$)(?! or )", text, re.MULTILINE)
    if len(set(listed)) == 1:
        return listed[0].upper()
    # The article "A" and the pronoun "I" are followed by a word. Other lone capitals are options.
    letter = r"(?<![\w'.-])(?![AI] (?!is |or |and |because )[a-z]|I')([A-J])(?![\w'-]|\.\w)"
    marked = re.sub(rf"\(([A-Ja-j])\)|{letter}", r" option\1\2 ", text)
    found = {name for _, name in phrases.asserted(marked, [f"option{each}" for each in "ABCDEFGHIJ"])}
    return found.pop()[-1] if len(found) == 1 else None


def _option_named(text: str, question: str) -> str | None:
    parts = re.split(r"(?:^|\s)\(?([A-J])[).:] +", question)[1:]
    options = {
        words.partition("\n")[0]: letter for letter, words in zip(parts[::2], parts[1::2], strict=True)
    }
    found = {options[words] for _, words in phrases.asserted(text, list(options), question)}
    return found.pop() if len(found) == 1 else None


@dataclass(frozen=True)
class Label(Grader):
    name = "label"
    rule = "the one label of the answer column that the text marks, opens with or ends on"
    labels: tuple[str, ...] = ("yes", "no")

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        picked = self._pick(answers.marked_answer(text) or "", question) or self._pick(text, question)
        return Verdict(picked, picked is not None and _meaning(picked) == _meaning(expected))

    def _pick(self, text: str, question: str) -> str | None:
        sentences = phrases.sentences(text)
        given = [list(phrases.asserted(sentence, self.labels, question)) for sentence in sentences]
        if given and given[0]:
            place, label = given[0][0]
            # "Yes, ..." and "Sentiment: positive" settle it, whatever the explanation goes on to mention.
            opening = re.split(r"[,;.(]| - ", sentences[0].partition(":")[2] or sentences[0])[0]
            if phrases.bare_words(opening) == phrases.bare_words(label) or (place == 0 and label in TRUTH):
                return label
        last = next(filter(None, reversed(given)), [])
        return last[0][1] if len({_meaning(label) for _, label in last}) == 1 else None


TRUTH = {"yes": "yes", "true": "yes", "y": "yes", "t": "yes", "no": "no", "false": "no", "n": "no", "f": "no"}


def _meaning(label: str) -> str:
    plain = " ".join(phrases.bare_words(label))
    return TRUTH.get(plain, plain)


class Exact(Grader):
    name = "exact"
    rule = "the marked answer or the whole text, equal but for case, spacing and a final stop; JSON by value"

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        given = next(iter(FENCE.findall(text)), None) or answers.marked_answer(text) or text
        return Verdict(given.strip() or None, _canonical(given) == _canonical(expected))


def _canonical(text: str) -> str:
    if is_json(text):
        return json.dumps(json.loads(text), sort_keys=True)
    return " ".join(text.casefold().split()).removesuffix(".")


def is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


class Contains(Grader):
    name = "contains"
    rule = "the expected words appear in the marked answer or else the text, and are not denied there"

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        marked = answers.marked_answer(text)
        if re.fullmatch(answers.NUMBER, expected) and "=" in text:  # working passes through many numbers
            return Number().grade(text, expected, question)
        if re.fullmatch("[A-J]", expected):  # or the article would pass for an A
            found = _letter(marked or text) == expected
        elif phrases.PUNCTUATION.issuperset(phrases.words(expected)):
            found = expected == (marked or text).strip()
        else:
            found = any(phrases.asserted(marked or text, [expected], question))
        return Verdict(expected if found else marked, found)


class Overlap(Grader):
    name = "overlap"
    rule = (
        f"some passage has a word F1 of at least {LEAST_OVERLAP} with the expected text, holds its numbers, "
        "and is negated only if it is"
    )

    def expected(self, solution: str) -> str:
        return solution

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        said, length = phrases.sentences(text), len(phrases.sentences(expected))
        passages = [" ".join(said[start : start + length]) for start in range(len(said))]
        best = max([*passages, text], key=lambda passage: phrases.word_f1(passage, expected))
        numbers = {word for word in phrases.words(expected) if word[-1].isdigit()}
        agrees = numbers <= set(phrases.words(best)) and phrases.is_negated(best) == phrases.is_negated(
            expected
        )
        return Verdict(best or None, agrees and phrases.word_f1(best, expected) >= LEAST_OVERLAP)


@dataclass(frozen=True)
class Code(Grader):
    name = "code"
    rule = "the code in the text passes the question's tests"
    tests: Tests

    def run(self, text: str, cancelled: Event | None = None) -> Verdict:
        return Verdict("\n".join(self.tests.code_in(text)) or None, self.tests.passed_by(text, cancelled))


class Function(Grader):
    """The user's own, named as `file.py:function` or `module:function`."""

    rule = "your own function decides"

    def __init__(self, spec: str) -> None:
        where, _, function = spec.rpartition(":")
        self.name = re.split(r"[/\\]", spec)[-1]
        try:
            self.function: Callable[[str, str], object] = (
                runpy.run_path(where)[function] if where.endswith(".py") else pkgutil.resolve_name(spec)
            )
        except Exception as error:
            cause = f"{type(error).__name__}: {one_line(error)}"
            raise RedraftError(f"cannot load the grader {spec} ({cause}); write file.py:function") from None

    def expected(self, solution: str) -> str:
        return solution

    def grade(self, text: str, expected: str, question: str) -> Verdict:
        usage = "it takes (text, expected), and returns True, False or (extracted, correct)"
        try:
            returned = self.function(text, expected)
        except Exception as error:
            raise RedraftError(
                f"{self.name} raised {type(error).__name__}: {one_line(error)}; {usage}"
            ) from None
        extracted, correct = (
            returned if isinstance(returned, tuple) and len(returned) == 2 else (None, returned)
        )
        require(correct in (True, False), f"{self.name} returned {returned!r:.40}; {usage}")
        return Verdict(None if extracted is None else str(extracted), bool(correct))

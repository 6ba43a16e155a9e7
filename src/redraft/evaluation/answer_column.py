"""Chooses the grader that fits a user's answer column as a whole."""

import re
from collections.abc import Callable, Sequence

from redraft.errors import RedraftError, require
from redraft.evaluation import answers, graders, phrases
from redraft.evaluation.graders import Grader
from redraft.utils.settings import require_known

NAMES = ("number", "math", "choice", "label", "exact", "contains", "overlap", "code")
# A column that holds part of one of these has the rest as possible answers too.
LABEL_SETS = (
    {"yes", "no", "true", "false"},
    {"yes", "no", "maybe"},
    {"positive", "negative", "neutral", "mixed"},
    {"entailment", "contradiction", "neutral"},
)
MOST_LABELS = 100
SHORT_WORDS, MOST_WORDS = 5, 60
MOST = 0.9  # the share of a column of text that must suit its grader
# A unit may follow, but no word that changes the value.
QUANTITY = re.compile(
    rf"[€£¥]?{answers.NUMBER}(?: ?%| (?![ap]m$|hundred|thousand|dozen|\w+illion)[a-z]+)?\.?"
)
CALCULATION = re.compile(r"\d\s*[-+*/x\u00d7\u00f7]\s*\$?\d[\d.,]*\s*=\s*\$?-?\d")
FORMULA = re.compile(
    r".*(?:\\[a-z]+|\w\^).*|(?!.*[\d)] +\d)(?=.*\d)(?=.*[+*=(])(?:[-+*/=(),.\d ]|[a-z](?![a-z]))+"
)
CODE = re.compile(
    r"```|^\s*(?:def \w+\(|class \w+[:(]|function \w*\(|#include|SELECT\b.*\bFROM\b)", re.MULTILINE
)
ADVICE = "name one with --grader: exact, contains, overlap or your own file.py:function"


def choose_grader(column: Sequence[str], name: str | None = None) -> Grader:
    """The grader that is named, or else the one that the answers call for."""
    if name and ":" in name:
        return graders.Function(name)
    keys = [_key(cell) for cell in column]
    name = name or _fitting(keys)
    require_known(name, NAMES, "grader")
    require(name != "code", 'the code grader needs "tests" in every row')
    if name == "choice":
        letters = {option[1].upper() for key in keys if (option := graders.OPTION.fullmatch(key))}
        return graders.Choice(tuple(sorted(letters | set("ABCD"))))
    if name == "label":
        return graders.Label(tuple(sorted(_known_labels(keys) or _labels(keys))))
    plain = (graders.Number, graders.Math, graders.Exact, graders.Contains, graders.Overlap)
    return next(grader() for grader in plain if grader.name == name)


def _key(cell: str) -> str:
    """A worked solution stands for its result. A sentence that merely holds a number does not."""
    worked = CALCULATION.search(cell) and not FORMULA.fullmatch(cell) and not CODE.search(cell)
    key = answers.marked_answer(cell) or (worked and answers.final_answer(cell)) or cell
    return key.replace("\u2212", "-")


def _fitting(keys: Sequence[str]) -> str:
    def share(fits: Callable[[str], object]) -> float:
        return sum(bool(fits(key)) for key in keys) / len(keys)

    if share(QUANTITY.fullmatch) == 1:
        return "number"
    if share(graders.OPTION.fullmatch) == 1:
        return "choice"
    if share(graders.is_json) == 1:
        return "exact"
    require(
        not share(CODE.search), f'no grader fits answers that are code; give each row "tests", or {ADVICE}'
    )
    if share(lambda key: QUANTITY.fullmatch(key) or FORMULA.fullmatch(key)) >= MOST and share(
        FORMULA.fullmatch
    ):
        return "math"
    if share(QUANTITY.fullmatch) >= MOST:
        odd = next(key for key in keys if not QUANTITY.fullmatch(key))
        raise RedraftError(
            f"no grader fits answers that are numbers but for {odd[:30]!r}; correct it, or {ADVICE}"
        )
    labels = _labels(keys)
    repeats = 2 <= len(labels) <= min(len(keys) / 2, MOST_LABELS)
    if _known_labels(keys) or (repeats and share(_is_short) == 1):
        return "label"
    if share(_is_short) >= MOST:
        return "contains"
    if share(lambda key: SHORT_WORDS - 1 <= _length(key) <= MOST_WORDS) >= MOST:
        return "overlap"
    shortest, longest = min(keys, key=_length), max(keys, key=_length)
    span = f"from {shortest[:30]!r} to " if _is_short(shortest) else "to "
    raise RedraftError(f"no grader fits answers that run {span}{_length(longest)} words; {ADVICE}")


def _length(key: str) -> int:
    """In words, of which two characters make about one in a script without spaces."""
    return len(key.split()) + len(re.findall(f"[{phrases.UNSPACED}]", key)) // 2


def _is_short(key: str) -> bool:
    """A name or a term, and no sentence."""
    return _length(key) <= (SHORT_WORDS - 2 if key.endswith(".") else SHORT_WORDS)


def _labels(keys: Sequence[str]) -> set[str]:
    return {key.casefold().removesuffix(".") for key in keys}


def _known_labels(keys: Sequence[str]) -> set[str] | None:
    labels = _labels(keys)
    if labels in ({"y", "n"}, {"t", "f"}):
        return labels | LABEL_SETS[0]
    return next((known for known in LABEL_SETS if labels <= known), None)

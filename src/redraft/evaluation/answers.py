"""Finds the one answer that a text commits to, and compares it with the right one."""

import re
from fractions import Fraction

from redraft.errors import needs_extra

MARKER = re.compile(
    r"(?:^####(?= *\S*\d\S* *$)|^A:|\b[Aa]nswer(?: is\b:?|:|\*\*:))[\s*:]*(?=\S)", re.MULTILINE
)
NUMBER = r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?"
# A number in prose: not the start of a formula, a time, a list or a choice of several.
LONE_NUMBER = re.compile(
    rf"[^\d\\^(\[]*?(?>({NUMBER}))(?!\w|[:^]\S| *[-+*/\\] *[\w(]|(?:[,;]| or| and) *-?\$?\d)"
)
DECORATION = re.compile(r"\\(?:text|mathrm|mathbf|textbf)\{([^{}]*)\}|\\[!,;()\[\]]|\\(?=[$%])|\*\*")
PROSE = re.compile(r"(?=.*(?:[;:]|[^\W\d_]{2}))[\w\s.,;:'/&-]+")


def final_answer(text: str) -> str | None:
    """What is marked as the answer, else the last number, else the last line. Code has none."""
    if marked := marked_answer(text):
        return marked
    if not text.strip() or text.rstrip().endswith("```"):
        return None
    numbers = re.findall(NUMBER, text)
    return numbers[-1] if numbers else text.strip().splitlines()[-1]


def marked_answer(text: str) -> str | None:
    """The last box, else the rest of the sentence after the last marker, such as #### or "the answer is"."""
    if boxed := last_box(text):
        return boxed
    markers = list(MARKER.finditer(text))
    if not markers:
        return None
    rest = text[markers[-1].end() :].strip()
    line = rest.partition("\n")[0]
    if markers[-1][0].startswith(("A:", "Answer")) and re.search(r"\n.*\d|[\w%]\. .*\d", rest, re.DOTALL):
        return None  # the marker opens the working, and is not its end
    return re.split(r"(?<!Mr)(?<!Mrs)(?<!Ms)\. (?=[A-Z])", line)[0].strip().removesuffix(".")


def last_box(text: str) -> str | None:
    boxes = list(re.finditer(r"\\(?:boxed|fbox) *(?:\{|(?<= )([^\s$]+))", text))
    if not boxes or boxes[-1][1]:
        return boxes[-1][1] if boxes else None
    depth, start = 1, boxes[-1].end()
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : start + brace.start()].strip()
    return None


def same_answer(given: str | None, right: str) -> bool:
    """Numbers by value, words and lists by their parts, and anything else as mathematics."""
    if not given:
        return False
    plain = DECORATION.sub(lambda match: match[1] or "", given).replace("{,}", ",").replace("\u2212", "-")
    if re.fullmatch(NUMBER, right):
        if lone := LONE_NUMBER.match(plain.rpartition("=")[2]):
            return _value(lone[1]) == _value(right)
        if not re.search(r"[\d\\]", plain):
            return False  # mere words, which SymPy would take milliseconds to read as a product of symbols
    elif PROSE.fullmatch(right):
        words, wanted = _words(plain), _words(right)
        if numbers := _values(right):
            return _values(plain) == numbers and set(wanted) <= set(words)
        return words[: len(wanted)] == wanted and "or" not in words[len(wanted) :]
    return same_mathematics(given, right)


def same_mathematics(given: str | None, right: str) -> bool:
    if not given:
        return False
    if "".join(given.split()) == "".join(right.split()):
        return True
    with needs_extra("eval"):
        from math_verify import parse, verify  # both give up after five seconds

    def parsed(latex: str) -> list[object]:
        return parse(
            rf"\boxed{{{latex.strip('$ ')}}}", fallback_mode="no_fallback", extraction_mode="first_match"
        )

    return bool(verify(parsed(right), parsed(given)))


def _value(number: str) -> Fraction | None:
    top, _, bottom = re.sub("[$,]", "", number).partition("/")
    try:
        return Fraction(top) / int(bottom or 1)
    except (ZeroDivisionError, ValueError):  # the latter for thousands of digits
        return None


def _values(text: str) -> list[Fraction | None]:
    return [_value(number) for number in re.findall(NUMBER, text)]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text.casefold().replace(".", ""))

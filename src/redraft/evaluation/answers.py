"""Finds the one answer that a text commits to, and compares it with the right one."""

import re
from collections.abc import Iterator
from fractions import Fraction

from redraft.errors import needs_extra

MARKER = re.compile(
    r"(?:^####(?= *\S*\d\S* *$)|<answer>"
    r"|(?P<heading>^A:|\b(?:Answer|ANSWER)\**:|^[#* ]*(?i:(?:final )?answer)\** *$)"
    r"|\b(?i:answer\**(?: (?:is|would be|should be)\b:?|:| =)))[\s*:]*(?=\S)",
    re.MULTILINE,
)
# What follows "this answer is" when the text remarks on its answer, and gives no new one.
REMARK = re.compile(
    r"(?:\w+ly |also |indeed )?(?:consistent|reasonable|valid|based|obtained|derived|found|given|verified"
    r"|confirmed|supported|rounded|expressed|helpful|clear|simple|as follows|correct|right because)\b"
)
DISPLAYED = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$|```\w*\n(.*?)```", re.DOTALL)
SENTENCE_END = re.compile(r"(?<!Mr)(?<!Mrs)(?<!Ms)(?<!Dr)(?<!St)(?<!\b[A-Z])\.\** (?=[A-Z])|</answer>")
REASON = re.compile(r",? (?:because|since|as) |(?<=\w) \((?=[^()]*\)\W*$)")
OUT_OF = re.compile(r"(?<=\d) out of \d+\W*$")
NUMBER = r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?"
# A number in prose: not the start of a formula, a time, a list or a choice of several.
LONE_NUMBER = re.compile(
    rf"[^\d\\^(\[]*?(?>({NUMBER}))(?!\w|[:^]\S| *[-+*/\\] *[\w(]|(?:[,;]| or| and) *-?\$?\d)"
)
DECORATION = re.compile(r"\\(?:text|mathrm|mathbf|textbf)\{([^{}]*)\}|\\[!,;()\[\]]|\\(?=[$%])|\*\*")
PROSE = re.compile(r"(?=.*(?:[;:]|[^\W\d_]{2}))[\w\s.,;:'/&-]+")


def final_answer(text: str) -> str | None:
    """The marked answer, else the last number, else the last line. Code has none."""
    marked = list(_marked_answers(text))
    if marked:
        # In "The answer is 72. I hope that answer is of use", only the first marker gives a value.
        return next((each for each in marked if re.search(r"[\d\\]", each)), marked[0])
    if not text.strip() or text.rstrip().endswith("```"):
        return None
    last_line = text.strip().splitlines()[-1]
    bold = re.findall(rf"\*\*[^*\d]*?({NUMBER})[^*\d]*\*\*", last_line)
    numbers = bold if len(bold) == 1 else re.findall(NUMBER, OUT_OF.sub("", _plain(text)))
    return numbers[-1] if numbers else last_line


def marked_answer(text: str) -> str | None:
    """The last box, else the rest of the sentence after the last marker, such as #### or "the answer is"."""
    return next(_marked_answers(text), None)


def _marked_answers(text: str) -> Iterator[str]:
    """From the last to the first."""
    if boxed := last_box(text):
        yield boxed
        return
    for marker in reversed(list(MARKER.finditer(text))):
        rest = text[marker.end() :].strip()
        if displayed := DISPLAYED.match(rest):
            yield " ".join("".join(displayed.groups("")).split()).removesuffix(".")
            continue
        phrase = SENTENCE_END.split(rest.partition("\n")[0])[0].strip().removesuffix(".")
        if marker["heading"] and _opens_working(phrase, rest):
            return
        if not REMARK.match(phrase):
            yield phrase


def _opens_working(phrase: str, rest: str) -> bool:
    """Whether "Answer:" heads a whole solution, and is not followed by the result itself."""
    bare = len(phrase.split()) <= 3 and not re.search(r"[=:]|^Step", phrase)
    numbered_list = re.match(r"1[.)] .*\n\W*2[.)] ", rest, re.DOTALL)
    return bool(numbered_list or (not bare and re.search(r"\n.*\d|[\w%]\. .*\d", rest, re.DOTALL)))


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


def lone_number(answer: str) -> str | None:
    """The one number that an answer gives, without its unit, its reason or the sum that leads to it."""
    claim = REASON.split(_plain(answer))[0].rpartition("=")[2]
    lone = LONE_NUMBER.match(claim)
    return lone[1] if lone and not re.search(r"\bnot\b", claim[: lone.start(1)]) else None


def same_answer(given: str | None, right: str) -> bool:
    """Numbers by value, words and lists by their parts, and anything else as mathematics."""
    if not given:
        return False
    plain = _plain(given)
    if re.fullmatch(NUMBER, right):
        if lone := lone_number(given):
            return _value(lone) == _value(right)
        if not re.search(r"[\d\\]", plain) or re.search(r"\bnot\b", plain):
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


def _plain(latex: str) -> str:
    return DECORATION.sub(lambda match: match[1] or "", latex).replace("{,}", ",").replace("\u2212", "-")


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

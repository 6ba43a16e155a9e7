"""Finds words in prose, and tells a text that asserts them from one that denies them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no space between words
WORD = re.compile(
    rf"[{UNSPACED}]|(?:(?<!\w)-)?\d+(?:[.:/-]\d+)*|[^\W\d_{UNSPACED}]+(?:\+\+|#)?|[^\w\s*_`\"'\\$-]"
)
PUNCTUATION = set(".,;:!?()[]{}#/\u2013\u2014\u201c\u201d\u3001\u3002")
ARTICLES = {"a", "an", "the"}
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH, DAY = rf"(?P<month>{'|'.join(MONTHS)})[a-z]*\.?", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
DATES = [
    re.compile(rf"\b{date},? (?P<year>\d{{4}})\b") for date in (f"{MONTH} {DAY}", f"{DAY} (?:of )?{MONTH}")
]
NEGATION = re.compile(r"\b(?:not(?! only| just)|never|neither|nor|no longer)\b|不 是")
# These read the words on either side of a phrase, joined by spaces.
DENIED_BEFORE = re.compile(
    rf"(?:(?:{NEGATION.pattern})(?: (?!is |was |are |were |but )\w+){{0,3}}|\bnot (?:think|believe)(?: \w+)*"
    r"|\b(?:than|instead of|unlike|or)(?: the| an?)?) $"
)
DENIED_AFTER = re.compile(
    rf"(?:(?:is|was|are|were|does|do|did|has|have|can|could|would|will) )?(?:{NEGATION.pattern})"
    r"|(?:is|was) (?:wrong|incorrect)\b"
)
NOT_A_DETERMINER = {"i", "you", "he", "she", "it", "we", "they", "there", "this", "that", "the", "because"}


def words(text: str) -> list[str]:
    """Words, numbers and punctuation, without case or accents. Dates are written as 2024-03-05."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
    text = re.sub(r"n['\u2019]t\b|(?<=can)not\b", " not", text).replace("\u2019", "'")
    text = re.sub(r"\b(?:[a-z]\.){2,}", lambda initials: initials[0].replace(".", ""), text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    for date in DATES:
        text = date.sub(lambda at: f"{at['year']}-{MONTHS.index(at['month']) + 1:02}-{at['day']:0>2}", text)
    return WORD.findall(text.replace("\n", " ; "))


def bare_words(text: str) -> list[str]:
    """Without punctuation or a leading article, unless there is nothing else."""
    found = words(text)
    found = [word for word in found if word not in PUNCTUATION] or found
    return found[1:] if len(found) > 1 and found[0] in ARTICLES else found


def asserted(text: str, phrases: Sequence[str], question: str = "") -> Iterator[tuple[int, str]]:
    """(how many words precede it, phrase) wherever the text gives one, unless as denied or as one option.

    Where phrases overlap, as "spam" and "not spam" do, the longest is meant.
    """
    said = words(text)
    places = [at for at, word in enumerate(said) if word not in PUNCTUATION]
    content = [said[at] for at in places]
    wanted = sorted(((bare_words(phrase), phrase) for phrase in phrases), key=lambda each: -len(each[0]))
    # "Venus does not have a moon" asserts Venus, if the question was which planet does not.
    asks_for_negation = is_negated(question)
    taken = 0
    for start in range(len(content)):
        for parts, phrase in wanted:
            if start < taken or not parts or content[start : start + len(parts)] != parts:
                continue
            taken = start + len(parts)
            before, after = said[: places[start]][-12:], said[places[taken - 1] + 1 :][:4]
            if parts == ["no"] and after and after[0].isalpha() and after[0] not in NOT_A_DETERMINER:
                continue  # as in "no doubt"
            denied = DENIED_BEFORE.search(" ".join([*before, ""])) or (
                DENIED_AFTER.match(" ".join(after)) and not asks_for_negation
            )
            if not denied and after[:1] not in (["or"], ["?"]):
                yield start, phrase


def is_negated(text: str) -> bool:
    return bool(NEGATION.search(" ".join(words(text))))


def sentences(text: str) -> list[str]:
    return [each for each in re.split(r"(?<=[.!?])\s+|(?<=\u3002)|\n+", text.strip()) if each]


def word_f1(text: str, reference: str) -> float:
    """SQuAD's measure: the harmonic mean of the shares of each one's words that the other has."""
    ours, theirs = (
        Counter(word for word in bare_words(each) if word not in ARTICLES) for each in (text, reference)
    )
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)

"""Generated word problems: one quantity below 100, changed by two to six events."""

import itertools
import random
import re
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Split = Literal["train", "validation", "test"]

WORDS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
LISTS = {key: WORDS[key].split() for key in ("she", "he", "things", "containers", "groups")}
LARGEST = 99
EVENT_WEIGHTS = {
    "add": 24, "gift": 8, "subtract": 32, "add_packs": 7, "subtract_packs": 5,
    "double": 7, "triple": 4, "halve": 7, "split": 6,
}  # fmt: skip


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: int


class Event(NamedTuple):
    kind: str
    numbers: dict[str, int]
    working: str
    total: int


def problems(split: Split, seed: int = 0) -> Iterator[Problem]:
    """An endless stream. Splits share no chain of calculations, however it is worded."""
    rng = random.Random(f"{split}/{seed}")
    while True:
        start = rng.randint(2, 70)
        events = _draw_events(rng, start, *rng.choices(range(2, 7), weights=(4, 3, 2, 2, 2)))
        if split_of("; ".join(event.working for event in events)) == split:
            yield _Story(rng).tell(start, events)


def split_of(calculations: str) -> Split:
    bucket = zlib.crc32(calculations.encode()) % 20
    return "test" if bucket == 0 else "validation" if bucket == 1 else "train"


def final_answer(text: str) -> int | None:
    match = re.search(r"The answer is (\d+)\.\s*$", text)
    return int(match[1]) if match else None


def _draw_events(rng: random.Random, total: int, count: int) -> list[Event]:
    events: list[Event] = []
    while len(events) < count:
        [kind] = rng.choices(list(EVENT_WEIGHTS), list(EVENT_WEIGHTS.values()))
        event = _draw_event(rng, kind, total)
        if event and 2 <= event.total <= LARGEST:
            events.append(event)
            total = event.total
    return events


def _draw_event(rng: random.Random, kind: str, total: int) -> Event | None:
    sign, symbol = (-1, "-") if kind.startswith("subtract") else (1, "+")
    if kind in ("double", "triple"):
        n = 2 if kind == "double" else 3
        return Event(kind, {}, f"{total} * {n} = {total * n}", total * n)
    if kind in ("halve", "split"):
        n = 2 if kind == "halve" else rng.randint(2, 5)
        return None if total % n else Event(kind, {"n": n}, f"{total} / {n} = {total // n}", total // n)
    if kind.endswith("packs"):
        k, each = rng.randint(2, 6), rng.randint(2, 9)
        n, numbers, product = k * each, {"k": k, "each": each}, f"{k} * {each} = {k * each} and "
    else:
        n = rng.randint(2, rng.choice((20, 60)))
        numbers, product = {"n": n}, ""
    return Event(kind, numbers, f"{product}{total} {symbol} {n} = {total + sign * n}", total + sign * n)


class _Story:
    """Puts a chain of events into words, with one cast and one tense."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.tense = rng.choice((1, 2))
        they, self.them, their = rng.choice((("she", "her", "her"), ("he", "him", "his")))
        name = self.invent_word().title() if rng.random() < 0.05 else rng.choice(LISTS[they])
        things = self.invent_word() + "s" if rng.random() < 0.05 else rng.choice(LISTS["things"])
        friend = rng.choice([other for other in LISTS["she"] + LISTS["he"] if other != name])
        self.cast = {"name": name, "they": they, "their": their, "things": things, "friend": friend}

    def invent_word(self) -> str:
        """Unseen names and things must be copied, not recalled."""
        letters = itertools.islice(itertools.cycle(("bcdfghjklmnprstvwz", "aeiou")), self.rng.randint(3, 6))
        return "".join(map(self.rng.choice, letters))

    def fill(self, template: str, **slots: object) -> str:
        text = re.sub(r"\((\w+)/(\w+)\)", lambda verb: verb[self.tense], template)
        text = re.sub(r"\[([^\]]*)\]", lambda options: self.rng.choice(options[1].split("|")), text)
        slots |= {key: self.fill(WORDS[key]) for key in ("other", "place") if f"{{{key}}}" in text}
        return text.format(**self.cast, **slots)

    def phrase(self, options: list[str]) -> str:
        """As in real prose, some phrasings are more common than others."""
        return self.rng.choices(options, [1 / rank for rank in range(1, len(options) + 1)])[0]

    def tell(self, start: int, events: list[Event]) -> Problem:
        rng, answer = self.rng, events[-1].total
        asked, solved = zip(*map(self.tell_event, events), strict=True)
        question = [self.fill(rng.choice(WORDS["openings"]), n=start), *asked]
        if rng.random() < 0.2:
            aside = self.fill(rng.choice(WORDS["asides"]), n=rng.randint(5, 60))
            question.insert(rng.randint(1, len(question)), aside)
        question.append(
            self.fill(rng.choice(WORDS["questions"]), who=self.cast[rng.choice(("name", "they"))])
        )
        solution = [
            self.fill(self.phrase(WORDS["first_lines"]), n=start),
            *(f"Step {number}: {line}" for number, line in enumerate(solved, 1)),
            self.fill(self.phrase(WORDS["last_lines"]), n=answer) + f" The answer is {answer}.",
        ]
        return Problem(" ".join(question), "\n".join(solution), answer)

    def tell_event(self, event: Event) -> tuple[str, str]:
        rng, words = self.rng, WORDS["events"][event.kind]
        verbs, rest = rng.choice(words["verbs"])
        slots = {
            **event.numbers,
            "verb": self.fill(verbs),
            "whom": rng.choice((self.them, self.cast["name"])),
            "containers": rng.choice(LISTS["containers"]),
            "groups": rng.choice(LISTS["groups"]),
        }
        link = WORDS["link"] + " " if rng.random() < 0.5 else ""
        asked = self.fill(f"{link}{words.get('subject', '[{name}|{they}|{they}]')} {{verb}} {rest}.", **slots)
        told = self.fill(f"{{name}} {words['told']}{self.phrase(words['reasons'])}", **slots)
        total = self.fill(self.phrase(WORDS["totals"]), n=event.total)
        return asked[0].upper() + asked[1:], f"{told}: {event.working}. {total}"

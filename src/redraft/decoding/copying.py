"""Drafting that needs no training: what followed the text's last few tokens when they occurred before."""

import numpy as np

from redraft.decoding.canvas import Ints
from redraft.decoding.proposal import Guess

# The chance that the next token is the copied one, by the number of tokens that match before it.
CHANCE_AFTER = (0.0, 0.22, 0.4, 0.55, 0.65, 0.72, 0.77, 0.8, 0.83, 0.85, 0.87, 0.88, 0.9)
LONGEST_MATCH = len(CHANCE_AFTER) - 1
LOOP_TOKENS, LOOP_REPEATS = 16, 4


def copy_from_context(text: Ints, count: int, allowed: bytes | None = None) -> Guess:
    """`count` tokens from after the longest match, the latest of equals. Nothing if the last token is new.

    Each one's belief is its chance if those before it are right. With `allowed`, the copy begins with one of
    those tokens and is the first of equals, since a schema lists its keys in the order of the answer.
    """
    ends = np.flatnonzero(text[:-1] == text[-1])
    if allowed:
        following = text[ends + 1]
        ends = ends[np.frombuffer(allowed, np.uint8)[following // 8] >> following % 8 & 1 == 1]
    if not len(ends):
        return Guess([], [])
    matched = 1
    while matched < LONGEST_MATCH and len(longer := _still_matching(text, ends, matched)):
        ends, matched = longer, matched + 1
    source = text[ends[0 if allowed else -1] + 1 :][:count].tolist()
    tokens = (source * count)[:count]  # a copy that reaches the text's end goes on copying itself
    return Guess(tokens, [CHANCE_AFTER[min(matched + index, LONGEST_MATCH)] for index in range(count)])


def _still_matching(text: Ints, ends: Ints, matched: int) -> Ints:
    ends = ends[ends >= matched]
    return ends[text[ends - matched] == text[-1 - matched]]


def loop_start(answer: Ints) -> int:
    """Where an answer that keeps repeating itself first does so, or else its length.

    It loops if some run of LOOP_TOKENS tokens occurs LOOP_REPEATS times. Loops flatter any drafter.
    """
    starts: dict[bytes, list[int]] = {}
    for start in range(len(answer) - LOOP_TOKENS + 1):
        seen = starts.setdefault(answer[start : start + LOOP_TOKENS].tobytes(), [])
        seen.append(start)
        if len(seen) == LOOP_REPEATS:
            return seen[1] + LOOP_TOKENS
    return len(answer)

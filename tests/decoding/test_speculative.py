import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft.decoding.copying import CHANCE_AFTER, copy_from_context, loop_start
from redraft.decoding.proposal import Candidates, Guess, Slot, likeliest_tree, revised_guess
from redraft.decoding.tree import ROOT

NOTHING = Guess([], [])
PROPOSAL = [
    Slot(Candidates([1, 2], [0.6, 0.3]), Candidates([9], [1.0])),
    Slot(Candidates([3], [0.9]), Candidates([4, 5], [0.4, 0.1])),
]


def paths(tree):
    found = []
    for parent, token in zip(tree.parents, tree.tokens, strict=True):
        found.append([*([] if parent == ROOT else found[parent]), token])
    return found


@pytest.mark.parametrize(
    ("text", "tokens", "matched"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 2, 3], [4, 9, 3], 2),  # the longest match, though not the latest
        ([3, 4, 3, 5, 7, 3], [5, 7, 3], 1),  # the latest of equals
        ([6, 1, 2, 1], [2, 1, 2], 1),  # past the end, it repeats itself
    ],
)
def test_copying(text, tokens, matched):
    assert copy_from_context(np.array(text), 3) == (tokens, list(CHANCE_AFTER[matched : matched + 3]))


def test_a_new_token_has_nothing_to_copy():
    assert copy_from_context(np.array([1, 2, 3]), 3) == copy_from_context(np.array([1]), 3) == NOTHING


def test_a_loop_is_found_and_a_repeated_phrase_is_not():
    opening, phrase = list(range(100, 110)), list(range(20))
    assert loop_start(np.array(opening + phrase * 3)) == 70
    assert loop_start(np.array(opening + phrase * 6)) == 46


def test_the_tree_takes_the_likeliest_paths_and_follows_the_copy_past_the_slots():
    copy = Guess([1, 3, 7, 8], [0.5, 0.5, 0.5, 0.5])
    tree = likeliest_tree(PROPOSAL, copy, copy, 6)
    assert paths(tree) == [[1], [1, 3], [2], [1, 3, 7], [1, 3, 7, 8], [2, 4]]
    assert tree.chances == pytest.approx([0.6, 0.54, 0.3, 0.27, 0.135, 0.12])
    assert tree.depths == [1, 2, 1, 3, 4, 2] and tree.ancestors[5] == 0b100100
    assert tree.best_branch() == [1, 3, 7, 8] and tree.best_branch(2) == [4]
    assert paths(likeliest_tree([], copy, copy, 3)) == [[1], [1, 3], [1, 3, 7]]


def test_a_revised_guess_is_soft_unless_told_otherwise():
    assert revised_guess(PROPOSAL, Guess([1], [0.5]), hybrid=True) == ([1, 3], [0.6, 0.9])
    assert revised_guess(PROPOSAL, Guess([2], [0.5]), hybrid=True) == ([1, 4], [0.6, 0.4])
    assert revised_guess(PROPOSAL, NOTHING, hybrid=False) == ([1, 4], [1, 1])


@given(
    st.lists(st.integers(1, 8), min_size=5, max_size=5),
    st.integers(0, 9),
    st.sets(st.integers(1, 8), max_size=1),
)
def test_the_accepted_path_is_the_longest_that_the_target_would_write(text, size, stop_ids):
    copy = Guess([1, 3, 7, 8], [0.5] * 4)
    tree = likeliest_tree(PROPOSAL, copy, copy, size)
    path = tree.accepted([text[depth] for depth in (0, *tree.depths)], stop_ids)
    agreeing = [each for each in paths(tree) if each == text[: len(each)] and stop_ids.isdisjoint(each)]
    assert [tree.tokens[node] for node in path] == max(agreeing, key=len, default=[])

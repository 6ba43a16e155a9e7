"""What a drafter is asked and what it answers, and the drafts that follow from its answer."""

import heapq
from typing import NamedTuple

from redraft.decoding.tree import ROOT, DraftTree


class Guess(NamedTuple):
    """The tokens thought to come next, each with the belief in it. Slots beyond them are masks."""

    tokens: list[int]
    beliefs: list[float]


class Candidates(NamedTuple):
    """For one position, likeliest first."""

    tokens: list[int]
    chances: list[float]


class Slot(NamedTuple):
    """All slots are predicted at once, so of the tokens before it, a slot is told one thing only."""

    after_guess: Candidates  # if they are the ones that the drafter was shown
    otherwise: Candidates


Proposal = list[Slot]


def revised_guess(proposal: Proposal, shown: Guess, hybrid: bool) -> Guess:
    """The likeliest token of each slot. As in SPD, it is believed as far as the drafter is confident."""
    revised, follows = Guess([], []), True
    for depth, slot in enumerate(proposal):
        tokens, chances = slot.after_guess if follows else slot.otherwise
        follows = follows and shown.tokens[depth : depth + 1] == tokens[:1]
        revised.tokens.append(tokens[0])
        revised.beliefs.append(chances[0] if hybrid else 1.0)
    return revised


class _Fork(NamedTuple):
    """A node whose children may yet join the tree."""

    node: int
    depth: int
    chance: float
    follows_shown: bool
    follows_copy: bool
    children: Candidates


def likeliest_tree(proposal: Proposal, shown: Guess, copy: Guess, size: int) -> DraftTree:
    """The `size` likeliest paths. Past the drafter's slots, only the copy goes on."""
    tree = DraftTree()
    frontier: list[tuple[float, int, int, _Fork]] = []  # each fork's next child, by its rank

    def offer(fork: _Fork, rank: int) -> None:
        if rank < len(fork.children.tokens):
            heapq.heappush(frontier, (-fork.chance * fork.children.chances[rank], fork.node, rank, fork))

    def open_fork(node: int, depth: int, chance: float, follows_shown: bool, follows_copy: bool) -> None:
        if depth < len(proposal):
            children = proposal[depth].after_guess if follows_shown else proposal[depth].otherwise
        elif follows_copy:
            children = Candidates(copy.tokens[depth : depth + 1], copy.beliefs[depth : depth + 1])
        else:
            return
        offer(_Fork(node, depth, chance, follows_shown, follows_copy, children), 0)

    open_fork(ROOT, 0, 1.0, True, True)
    while frontier and len(tree) < size:
        negated_chance, _, rank, fork = heapq.heappop(frontier)
        token, here = fork.children.tokens[rank], slice(fork.depth, fork.depth + 1)
        offer(fork, rank + 1)
        open_fork(
            tree.add(fork.node, token, -negated_chance),
            fork.depth + 1,
            -negated_chance,
            fork.follows_shown and shown.tokens[here] == [token],
            fork.follows_copy and copy.tokens[here] == [token],
        )
    return tree

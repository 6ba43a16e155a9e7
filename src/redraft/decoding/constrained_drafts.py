"""Checks a tree of drafts under a constraint, at the cost of one mask a step.

Only the root's row is restricted. Where another row's free choice is valid, a mask would change nothing.
Where it is not, that row's node becomes the next step's root.
"""

from typing import NamedTuple

from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.constraint import Constraint
from redraft.decoding.copying import copy_from_context
from redraft.decoding.proposal import Candidates, Guess, Proposal, Slot
from redraft.decoding.tree import ROOT, DraftTree

MOST_MASKED_NODES = 3  # the size of a tree whose every row needs a mask


class Verdict(NamedTuple):
    path: list[int]  # the nodes confirmed
    tokens: list[int]  # theirs, and one more
    confidence: list[float]
    forced: list[int]  # what the grammar forces after those


def verify(
    tree: DraftTree, choices: list[int], confidence: list[float], canvas: Canvas, constraint: Constraint
) -> Verdict:
    """`choices` and `confidence` are the model's after the root, then after each node."""
    verdict, node = Verdict([], [], [], []), ROOT
    constraint.append(choices[0])
    while True:
        if verdict.forced:
            verdict.tokens.append(verdict.forced.pop(0))
            verdict.confidence.append(1.0)
        elif node == ROOT or constraint.extend([choices[node + 1]]):
            verdict.tokens.append(choices[node + 1])
            verdict.confidence.append(confidence[node + 1])
            room = canvas.answer_end - canvas.final - len(verdict.tokens)
            verdict.forced.extend(constraint.extend_by_forced(room))
        else:
            verdict.path.pop()
            return verdict
        child = tree.child(node, verdict.tokens[-1])
        if child is None or verdict.tokens[-1] in canvas.stop_ids:
            return verdict
        verdict.path.append(node := child)


def copy_within(text: Ints, size: int, constraint: Constraint, allowed: bytes) -> Guess:
    """The valid run of a copy. If the best one cannot even begin, that of one which can."""
    copy = copy_from_context(text, size)
    if copy.tokens and not _allows(allowed, copy.tokens[0]):
        copy = copy_from_context(text, size, allowed)
    valid = constraint.extend(copy.tokens)
    constraint.rewind(constraint.length - valid)
    return Guess(copy.tokens[:valid], copy.beliefs[:valid])


def node_masks(tree: DraftTree, constraint: Constraint) -> dict[int, bytes]:
    """By the prediction's entry. A node that is itself invalid is never reached, and needs none."""
    masks, root = {}, constraint.length
    for node in range(len(tree)):
        branch = tree.branch(node)
        if constraint.extend(branch) == len(branch) and not constraint.ended:
            masks[node + 1] = constraint.allowed()
        constraint.rewind(root)
    return masks


def opening_within(proposal: Proposal, allowed: bytes) -> Proposal:
    """Without the first tokens that are ruled out, whose chances go to the others."""
    if not proposal:
        return proposal
    offered = zip(*proposal[0].after_guess, strict=True)
    kept = {token: chance for token, chance in offered if _allows(allowed, token)}
    left = 1 - sum(proposal[0].after_guess.chances) + sum(kept.values())
    first = Candidates(list(kept), [min(chance / max(left, 1e-6), 1.0) for chance in kept.values()])
    return [Slot(first, first), *proposal[1:]]


def _allows(allowed: bytes, token: int) -> bool:
    return bool(allowed[token // 8] >> token % 8 & 1)

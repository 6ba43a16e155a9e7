"""Checks drafts against the model's own left-to-right choices, whoever drafted them."""

from collections.abc import Generator
from typing import Any

import numpy as np

from redraft.decoding.canvas import Canvas, Floats, Ints
from redraft.decoding.constrained_drafts import MOST_MASKED_NODES, node_masks, verify
from redraft.decoding.decoder import Read, Role
from redraft.decoding.tree import ROOT, DraftTree


def check(
    canvas: Canvas, tree: DraftTree, first_allowed: bytes | None, role: Role
) -> Generator[Read, Any, list[int]]:
    """One causal forward. Appends the drafts that it confirms, and the model's own next token.

    `first_allowed` is the constraint's mask, if there is one. Returns the tokens that it forces next.
    """
    allowed = {0: first_allowed} if first_allowed else {}
    if canvas.constraint and canvas.constraint.alters_samples:
        tree = tree.first(MOST_MASKED_NODES)
        allowed |= node_masks(tree, canvas.constraint)
    start = canvas.final
    window = range(start, start + 1 + max(tree.depths, default=0))
    if canvas.model.predicts_next:
        tokens, confidence, *_ = yield Read(
            window, np.array([start]), tree, "causal", shift=True, allowed=allowed, role=role
        )
    else:
        # The root and the drafts predict nothing here, so the choices are those of the masks after them.
        skipped = 1 + len(tree)
        allowed = {skipped + entry: bits for entry, bits in allowed.items()}
        prediction = yield Read(
            window,
            np.array([start - 1]),
            with_masks(tree, canvas.mask_id),
            "causal",
            allowed=allowed,
            role=role,
        )
        tokens, confidence = prediction.tokens[skipped:], prediction.confidence[skipped:]
    # There is a choice after the root, and after each node that the engine found room for.
    return accept(canvas, tree.first(len(tokens) - 1), tokens, confidence)


def with_masks(tree: DraftTree, mask_id: int) -> DraftTree:
    """A mask below the root and below each node. It sees only its own branch, as a block of one does."""
    masked = tree.first(len(tree))
    for parent in range(ROOT, len(tree)):
        masked.add(parent, mask_id, 0.0)
    return masked


def accept(canvas: Canvas, tree: DraftTree, tokens: Ints, confidence: Floats) -> list[int]:
    if canvas.constraint:
        verdict = verify(tree, tokens.tolist(), confidence.tolist(), canvas, canvas.constraint)
        path, forced = verdict.path, verdict.forced
        canvas.accept(path, np.array(verdict.tokens), np.array(verdict.confidence, np.float32))
    else:
        path, forced = tree.accepted(tokens.tolist(), canvas.stop_ids), []
        rows = [0, *(node + 1 for node in path)]
        canvas.accept(path, tokens[rows], confidence[rows])
    canvas.rejected = tree.best_branch(path[-1] if path else ROOT)
    return forced


def next_allowed(canvas: Canvas) -> bytes | None:
    return canvas.constraint.allowed() if canvas.constraint else None


def has_ended(canvas: Canvas, forced: list[int]) -> bool:
    """After a check, and once `forced` is appended."""
    stops = not canvas.stop_ids.isdisjoint([int(canvas.tokens[canvas.final - 1]), *forced])
    return stops or canvas.final + len(forced) >= canvas.limit

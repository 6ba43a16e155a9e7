"""Several drafts that share their openings, to be checked in one forward."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

ROOT = -1  # the last token of the text, which every draft continues
MOST_NODES = 31  # a node's ancestors are the bits of one 32-bit integer


@dataclass
class DraftTree:
    """Nodes come likeliest first, and so each after its parent: any number of the first are a tree too."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that the target accepts the path to the node
    ancestors: list[int] = field(default_factory=list)  # as bits, the node's own among them

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "DraftTree":
        """A single draft."""
        tree = cls()
        for parent, token in enumerate(tokens, ROOT):
            tree.add(parent, token, 1.0)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depths(self) -> list[int]:
        return [bits.bit_count() for bits in self.ancestors]

    def add(self, parent: int, token: int, chance: float) -> int:
        node = len(self)
        self.ancestors.append((0 if parent == ROOT else self.ancestors[parent]) | 1 << node)
        self.tokens.append(token)
        self.parents.append(parent)
        self.chances.append(chance)
        return node

    def first(self, count: int) -> "DraftTree":
        return DraftTree(
            self.tokens[:count], self.parents[:count], self.chances[:count], self.ancestors[:count]
        )

    def accepted(self, choices: Sequence[int], stop_ids: Container[int] = ()) -> list[int]:
        """The path that agrees with the target's `choices`: after the root, then after each node.

        It stops short of an end token, which is left for the target to add as its own.
        """
        path, reached = [], ROOT
        for node, (parent, token) in enumerate(zip(self.parents, self.tokens, strict=True)):
            if parent == reached and token == choices[reached + 1] and token not in stop_ids:
                path.append(reached := node)
        return path

    def child(self, parent: int, token: int) -> int | None:
        nodes = enumerate(zip(self.parents, self.tokens, strict=True))
        return next((node for node, own in nodes if own == (parent, token)), None)

    def branch(self, node: int) -> list[int]:
        """The tokens from the root down to `node`, its own included."""
        return [token for other, token in enumerate(self.tokens) if self.ancestors[node] >> other & 1]

    def best_branch(self, below: int = ROOT) -> list[int]:
        """The tokens down the likeliest child of each node."""
        tokens = []
        for node, parent in enumerate(self.parents):
            if parent == below:
                tokens.append(self.tokens[below := node])
        return tokens

"""A draft tree, and the one rule that verifies it."""

from typing import NamedTuple


class Path(NamedTuple):
    nodes: list[int]
    """The nodes that verification reached, from the root."""
    tokens: list[int]
    """The target's draw at each. All but the last were drafted."""


class Tree:
    """Node 0 is the sequence's last known token. Parents come before their children. Plain decoding is a lone root."""

    def __init__(self, root: int) -> None:
        self.tokens, self.parents, self.depths = [root], [-1], [0]
        self.chances = [1.0]
        """For each node, the chance that the whole path to it is accepted."""
        self.children: list[dict[int, int]] = [{}]

    @property
    def drafts(self) -> int:
        return len(self.tokens) - 1

    def add(self, parent: int, token: int, chance: float) -> int:
        """`chance` is given that the parent is reached. Proposers that agree share a node."""
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.chances.append(self.chances[parent] * chance)
            self.children.append({})
        return node

    def masks(self) -> list[int]:
        """For each draft node, itself and its drafted ancestors: node `i` is bit `i - 1`."""
        masks = [0]
        for node in range(1, len(self.tokens)):
            masks.append(masks[self.parents[node]] | 1 << (node - 1))
        return masks[1:]

    def walk(self, drawn: list[int]) -> Path:
        """`drawn` is the target's token at each node, or empty in the middle of a prompt.

        Every emitted token is the target's own draw, so the output is exact whatever the tree holds.
        """
        path = Path([], [])
        node = 0 if drawn else None
        while node is not None:
            path.nodes.append(node)
            path.tokens.append(drawn[node])
            node = self.children[node].get(drawn[node])
        return path

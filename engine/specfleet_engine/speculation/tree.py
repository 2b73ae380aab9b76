"""A draft tree, and the one rule that verifies it."""

from collections.abc import Container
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
        self.children: list[dict[int, int]] = [{}]
        self.step_probabilities = [1.0]
        """For each node, the chance that it is accepted once its parent has been."""
        self.probabilities = [1.0]
        """For each node, the chance that the whole path to it is accepted."""

    @property
    def drafts(self) -> int:
        return len(self.tokens) - 1

    def add(self, parent: int, token: int, step_chance: float) -> int:
        """Proposers that agree share a node, and the later one's chance stands."""
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.children.append({})
            self.step_probabilities.append(0)
            self.probabilities.append(0)
        self.step_probabilities[node] = step_chance
        self._spread(node)
        return node

    def lineage(self, node: int) -> list[int]:
        """The draft nodes on the way to `node`, ending with it."""
        nodes = []
        while node:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def path(self, node: int) -> tuple[int, ...]:
        """Their tokens."""
        return tuple(self.tokens[step] for step in self.lineage(node))

    def follow(self, tokens: list[int]) -> list[int]:
        """The node from which each token was drawn, as far as the tree reaches."""
        nodes = [0]
        for token in tokens[:-1]:
            if token not in self.children[nodes[-1]]:
                break
            nodes.append(self.children[nodes[-1]][token])
        return nodes

    def pruned(self, keep: Container[int]) -> "Tree":
        """Likeliest branch first, so that the accepted path mostly lies where it will stay."""
        tree = Tree(self.tokens[0])

        def copy(old: int, new: int) -> None:
            for child in sorted(self.children[old].values(), key=self.probabilities.__getitem__, reverse=True):
                if child in keep:
                    copy(child, tree.add(new, self.tokens[child], self.step_probabilities[child]))

        copy(0, 0)
        return tree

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

    def _spread(self, node: int) -> None:
        self.probabilities[node] = self.probabilities[self.parents[node]] * self.step_probabilities[node]
        for child in self.children[node].values():
            self._spread(child)

"""A tree of draft tokens, and the rule that verifies it."""

from collections.abc import Container
from typing import NamedTuple

ROOT = 0
"""The node that holds the sequence's last known token."""


class AcceptedPath(NamedTuple):
    """What verification kept of a tree. Both lists are empty for a sequence in the middle of its prompt."""

    nodes: list[int]
    """The root, then each accepted draft node."""
    tokens: list[int]
    """The token that the target sampled at each of those nodes. All but the last were also drafted."""


class DraftTree:
    """One sequence's draft tokens in one step.

    Nodes are numbered in the order in which they were added, so a parent comes before its children. A chain is a tree
    without forks, and plain decoding is a tree with only its root.
    """

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [-1]
        self.depths = [0]
        self.children: list[dict[int, int]] = [{}]
        """For each node, its children by their tokens."""
        self.edge_probabilities = [1.0]
        """For each node, the probability that it is accepted if its parent is."""
        self.probabilities = [1.0]
        """For each node, the probability that it is accepted: the product of the edge probabilities on its path."""

    @property
    def num_drafts(self) -> int:
        return len(self.tokens) - 1

    def add(self, parent: int, token: int, edge_probability: float) -> int:
        """Adds a child and returns its node. If it exists already, only its probability is replaced."""
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.children.append({})
            self.edge_probabilities.append(0)
            self.probabilities.append(0)
        self.edge_probabilities[node] = edge_probability
        self._update_probabilities(node)
        return node

    def path_nodes(self, node: int) -> list[int]:
        """The draft nodes from the root down to `node`, without the root."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def path_tokens(self, node: int) -> tuple[int, ...]:
        return tuple(self.tokens[each] for each in self.path_nodes(node))

    def follow(self, tokens: list[int]) -> list[int]:
        """The node after which each of the emitted `tokens` was sampled, as far as the tree reaches."""
        nodes = [ROOT]
        for token in tokens[:-1]:
            if token not in self.children[nodes[-1]]:
                break
            nodes.append(self.children[nodes[-1]][token])
        return nodes

    def subtree(self, nodes: Container[int]) -> "DraftTree":
        """A copy with only these nodes.

        The likeliest branch comes first, so that the KV of the accepted path seldom has to be moved.
        """
        tree = DraftTree(self.tokens[ROOT])

        def copy_children(old: int, new: int) -> None:
            for child in sorted(self.children[old].values(), key=self.probabilities.__getitem__, reverse=True):
                if child in nodes:
                    copy_children(child, tree.add(new, self.tokens[child], self.edge_probabilities[child]))

        copy_children(ROOT, ROOT)
        return tree

    def attention_masks(self) -> list[int]:
        """For each draft node, a bit for itself and for each drafted ancestor. Node `i` is bit `i - 1`."""
        masks = [0]
        for node in range(1, len(self.tokens)):
            masks.append(masks[self.parents[node]] | 1 << (node - 1))
        return masks[1:]

    def accept(self, sampled: list[int], blocked: Container[int] = ()) -> AcceptedPath:
        """Verifies the tree, given the token that the target sampled at each node.

        From the root, it descends while a child that is not `blocked` holds the sampled token. Every emitted token is
        the target's own sample, so the output is exact whatever the tree holds.
        """
        path = AcceptedPath([], [])
        node = ROOT if sampled else None
        while node is not None and node not in blocked:
            path.nodes.append(node)
            path.tokens.append(sampled[node])
            node = self.children[node].get(sampled[node])
        return path

    def _update_probabilities(self, node: int) -> None:
        self.probabilities[node] = self.probabilities[self.parents[node]] * self.edge_probabilities[node]
        for child in self.children[node].values():
            self._update_probabilities(child)

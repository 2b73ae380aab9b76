"""The draft trees that go into the target's pass, and the rule that verifies them."""

from typing import NamedTuple

import numpy as np

from specfleet_engine.host.library import host, writable
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.util.arrays import Bools, Ints


class AcceptedPaths(NamedTuple):
    """What verification kept of each tree, end to end. A sequence in the middle of its prompt has an empty path."""

    rows: Ints
    """The root, then each accepted draft node, as rows of the `DraftTrees`."""
    tokens: Ints
    """The token that the target sampled at each. All but a path's last were also drafted."""
    lengths: Ints  # [sequences]


class DraftTrees:
    """The chosen nodes of a forest, tree after tree. Each array but `sizes` and `roots` has an entry for each row.

    Within a tree the likeliest come first, so that the KV of the accepted path seldom has to be moved.
    """

    def __init__(self, forest: DraftForest, ranked: Ints) -> None:
        """`ranked` has the draft nodes, best first. A parent comes before its children."""
        self.forest = forest
        self.num_drafts = len(ranked)
        self._table = np.empty((8, forest.num_roots + len(ranked)), np.int64)
        trees = np.empty((2, forest.num_roots), np.int64)
        host().specfleet_arrange(forest.struct, ranked.tobytes(), len(ranked), writable(trees), writable(self._table))
        self.sizes: Ints = trees[0]
        """The rows of each tree, with its root."""
        self.roots: Ints = trees[1]
        self.nodes: Ints = self._table[0]
        """Each row's number in the forest."""
        self.ranks: Ints = self._table[1]
        """Its index in `ranked`. A root's is negative."""
        self.owners: Ints = self._table[2]
        self.offsets: Ints = self._table[3]
        """Its index in its tree."""
        self.tokens: Ints = self._table[4]
        self.depths: Ints = self._table[5]
        self.parents: Ints = self._table[6]
        self.masks: Ints = self._table[7]
        """A bit for the row itself and for each drafted ancestor. The row at offset `i` is bit `i - 1`."""

    def paths_to_rows(self, tree: int) -> list[tuple[int, ...]]:
        """For each row of one tree, the draft tokens that lead to it."""
        root = self.roots.item(tree)
        paths: list[tuple[int, ...]] = [()]
        for row in range(root + 1, root + self.sizes.item(tree)):
            paths.append((*paths[self.parents.item(row) - root], self.tokens.item(row)))
        return paths

    def accept(self, sampled: Ints, usable: Bools) -> AcceptedPaths:
        """Verifies the trees, given the token that the target sampled at each row.

        A row is accepted if it and all its ancestors are `usable`, and hold the tokens sampled at their parents. Every
        emitted token is the target's own sample, so the output is exact whatever the trees hold.
        """
        assert len(sampled) == len(usable) == len(self.tokens)
        rows = np.empty(len(sampled), np.int64)
        lengths = np.empty(len(self.sizes), np.int64)
        count = host().specfleet_accept(
            writable(self._table), len(rows), sampled.tobytes(), usable.tobytes(), writable(rows), writable(lengths)
        )
        return AcceptedPaths(rows[:count], sampled[rows[:count]], lengths)

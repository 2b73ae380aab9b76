"""The draft trees of a whole batch, while proposers grow them."""

import numpy as np

from specfleet_engine.host.library import NODE_FIELDS, Forest, host
from specfleet_engine.util.arrays import Bools, Floats, Ints

_TOKEN, _PARENT, _OWNER, _DEPTH, _HINT, _SLOT, _NUM_PREDICTED, _EDGE_PROBABILITY, _PROBABILITY = range(9)
"""The first fields of a `Node` in host/csrc/forest.h."""


class DraftForest:
    """One step's draft tokens: a tree for each sequence, in arrays with an entry for each node.

    Node `i` is the root of sequence `i`, and holds its last known token. The others are numbered in the order in which
    they were added, so a parent comes before its children. A chain is a tree without forks, and plain decoding is a
    tree with only its root. An array is valid until the next node is added.
    """

    def __init__(self, root_tokens: Ints) -> None:
        self.num_roots = len(root_tokens)
        self._nodes = np.empty((0, NODE_FIELDS), np.int64)
        self.struct = Forest(None, self.num_roots, 0)
        """The forest as the C library takes it."""
        self.make_room(self.num_roots)
        self.struct.size = self.num_roots
        host().specfleet_plant(self.struct, root_tokens.tobytes())

    def __len__(self) -> int:
        return int(self.struct.size)

    @property
    def tokens(self) -> Ints:
        return self._nodes[: self.struct.size, _TOKEN]

    @property
    def parents(self) -> Ints:
        """A root is its own parent."""
        return self._nodes[: self.struct.size, _PARENT]

    @property
    def owners(self) -> Ints:
        """The index in the batch of each node's sequence."""
        return self._nodes[: self.struct.size, _OWNER]

    @property
    def depths(self) -> Ints:
        return self._nodes[: self.struct.size, _DEPTH]

    @property
    def hints(self) -> Ints:
        """The likeliest child that `add` has put under each node, or 0. A draft model weighs it with its choices."""
        return self._nodes[: self.struct.size, _HINT]

    @property
    def expanded(self) -> Bools:
        """Whether the draft model has run on each node."""
        return self._nodes[: self.struct.size, _NUM_PREDICTED] > 0

    @property
    def draft_slots(self) -> Ints:
        """An expanded node's slot in the draft's KV, counted from the end of the known tokens."""
        return self._nodes[: self.struct.size, _SLOT]

    @property
    def edge_probabilities(self) -> Floats:
        """The probability that a node is accepted if its parent is."""
        return self._nodes[: self.struct.size, _EDGE_PROBABILITY].view(np.float64)

    @property
    def probabilities(self) -> Floats:
        """The probability that a node is accepted: the product of the edge probabilities on its path."""
        return self._nodes[: self.struct.size, _PROBABILITY].view(np.float64)

    def child(self, parent: int, token: int) -> int | None:
        return host().specfleet_find_child(self.struct, parent, token) or None

    def add(self, parent: int, token: int, edge_probability: float) -> int:
        """Adds a child and returns its node. If it exists already, only its probability is replaced."""
        assert 0 <= parent < self.struct.size
        self.make_room(1)
        return int(host().specfleet_add_hint(self.struct, parent, token, edge_probability))

    def path_nodes(self, node: int) -> list[int]:
        """The draft nodes from the root down to `node`, without the root."""
        nodes = []
        while node >= self.num_roots:
            nodes.append(node)
            node = self._nodes.item(node, _PARENT)
        return nodes[::-1]

    def path_tokens(self, node: int) -> tuple[int, ...]:
        return tuple([self._nodes.item(each, _TOKEN) for each in self.path_nodes(node)])

    def make_room(self, nodes: int) -> None:
        """Makes sure that so many more nodes can be added."""
        size = self.struct.size
        if size + nodes > len(self._nodes):
            grown = np.empty((2 * (size + nodes), NODE_FIELDS), np.int64)
            grown[:size] = self._nodes[:size]
            self._nodes = grown
            self.struct.nodes = grown.ctypes.data

"""Which draft nodes pay for their time.

Time has a price: the tokens a second that the engine has lately been making. A node earns its chance of being
accepted. Doing exactly the work that earns more than it costs gives the highest goodput in the long run, and since the
price is never below plain decoding's rate, no step is expected to fall behind plain decoding.

A longer step delays every request, though only some gain from it. So the time of one that has fallen behind plain
decoding counts several times over, which lowers what the others' nodes earn.
"""

from itertools import accumulate
from typing import NamedTuple

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.scheduling.scheduler import Batch
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.tree import Tree

_NODE_SECONDS = 2e-5
"""Python's share of a node."""
_LEAST_CHANCE = 0.02
_SLACK_TOKENS, _SLACK_SHARE = 0.5, 0.03
"""The lag that a request bears without weighing more."""
_WEIGHT_A_TOKEN, _MOST_WEIGHT = 4, 8
"""Capped, so that one request with a useless draft cannot stop a large batch from speculating."""


class Node(NamedTuple):
    probability: float
    sequence: Sequence
    place: int


class Sizer:
    """One step's trees, for the sequences that are decoding, and the worth of their nodes."""

    def __init__(self, batch: Batch, costs: CostCurve, speedup: float, fixed: bool) -> None:
        self.trees = {sequence: Tree(sequence.tokens[-1]) for sequence in batch.counts if sequence.speculates}
        self.fixed = fixed
        """Whether every node is verified, whatever it costs."""
        self.room = min(batch.spare_tokens, MAX_TREE_NODES * len(self.trees))
        self._costs, self._prices = costs, [0.0]
        keys = sum(sequence.slots for sequence in self.trees)
        self._context = keys // max(1, len(self.trees))
        self._tokens = sum(batch.counts.values())
        self._batch_s = costs.seconds(PassSize(self._tokens, 0, 0))
        self.filling = not all(sequence.decoding for sequence in batch.counts)
        """Whether prompts are being computed, so that more sequences will soon be decoding."""
        count, keys = len(self.trees) + len(batch.resting), keys + sum(one.slots for one in batch.resting)
        self.plain_price = 0 if fixed else count / costs.seconds(PassSize(count, keys, keys))
        self.price = speedup * self.plain_price
        """Tokens a second."""
        sizes = [size for size in (1, 4, 16, 64) if size <= max(1, self.room)]
        self.floor = 0 if fixed else max(_LEAST_CHANCE, min(self._bare_price(size) / size for size in sizes))
        """No node with a lower chance can pay."""
        self._worths = _worths([one for one in (*batch.counts, *batch.resting) if one.decoding])

    def nodes(self) -> list[Node]:
        """The draft nodes that may pay."""
        return [
            Node(probability, sequence, index)
            for sequence, tree in self.trees.items()
            for index, probability in enumerate(tree.probabilities)
            if index and probability >= self.floor
        ]

    def covered(self, nodes: list[Node]) -> dict[tuple[Sequence, int], float]:
        """The chance that these nodes reach each depth."""
        covered: dict[tuple[Sequence, int], float] = {}
        for probability, sequence, node in nodes:
            place = sequence, self.trees[sequence].depths[node]
            covered[place] = covered.get(place, 0) + probability
        return covered

    def best(self, nodes: list[Node]) -> tuple[list[Node], float]:
        """The nodes to verify, and the tokens that they earn beyond their cost. A parent ranks above its children."""
        ranked = sorted(nodes, key=self._earning, reverse=True)[: self.room]
        earned = accumulate(map(self._earning, ranked), initial=0.0)
        gain, count = max((tokens - self._price_of(count), count) for count, tokens in enumerate(earned))
        return ranked[:count], gain

    def pruned(self) -> dict[Sequence, Tree]:
        """The trees to verify, each with the target's slots for it. Drafts take only free pages."""
        kept: dict[Sequence, set[int]] = {}
        for _, sequence, index in self.best(self.nodes())[0]:
            nodes = kept.setdefault(sequence, set())
            if len(nodes) < MAX_TREE_NODES and sequence.kv.grow(sequence.slots + len(nodes) + 1):
                nodes.add(index)
        return {sequence: self.trees[sequence].pruned(nodes) for sequence, nodes in kept.items()}

    def _earning(self, node: Node) -> float:
        return node.probability * self._worths[node.sequence]

    def _price_of(self, count: int) -> float:
        """In tokens, for verifying `count` nodes on top of the batch. More nodes are never cheaper."""
        while len(self._prices) <= count:
            self._prices.append(max(self._prices[-1], self._bare_price(len(self._prices))))
        return self._prices[count]

    def _bare_price(self, count: int) -> float:
        seconds = self._costs.seconds(PassSize(self._tokens + count, 0, self._context * count))
        return self.price * (seconds + count * _NODE_SECONDS - self._batch_s)


def _worths(sequences: list[Sequence]) -> dict[Sequence, float]:
    """What a token of each counts for. Never above 1, so that the batch as a whole still gains."""
    excess = [max(0, one.lag_tokens - _SLACK_TOKENS - _SLACK_SHARE * one.output_tokens) for one in sequences]
    weights = [min(_MOST_WEIGHT, 1 + _WEIGHT_A_TOKEN * tokens) for tokens in excess]
    mean = sum(weights) / max(1, len(weights))
    return {one: min(1, weight / mean) for one, weight in zip(sequences, weights, strict=True)}

"""Chooses the draft nodes that are worth verifying, by goodput.

A node is expected to yield as many tokens as its probability of being accepted. Time spent on it has an opportunity
cost: the tokens that the engine would otherwise have made, at its recent rate. So for a set of nodes,

    gain = sum(probability * token value) - tokens_per_s * (pass time with them - pass time without them)

Taking the set with the largest gain gives the highest goodput in the long run. The rate is never below plain
decoding's, so no step is expected to be slower than plain decoding.

A longer step delays every request, though only some gain from it. So while a request lags behind plain decoding, the
other requests' tokens are given a value below 1.
"""

from itertools import accumulate
from typing import NamedTuple

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.scheduling.batch import Batch, Proposal
from specfleet_engine.scheduling.draft_tree import ROOT, DraftTree
from specfleet_engine.scheduling.sequence import Sequence

_HOST_S_PER_NODE = 2e-5
_MIN_PROBABILITY = 0.02
"""A less likely node is never verified, however cheap that would be."""
_TOLERATED_LAG_TOKENS = 0.5
_TOLERATED_LAG_SHARE = 0.03
_WEIGHT_PER_LAG_TOKEN = 4
MAX_LAG_WEIGHT = 8
"""The cap keeps one request with a useless draft from stopping a large batch's speculation."""


class Candidate(NamedTuple):
    """A node that may be verified."""

    probability: float
    sequence: Sequence
    node: int
    """Negative for a node that a proposer has not drafted yet, and only wants to know the worth of."""


class Selection(NamedTuple):
    candidates: list[Candidate]
    """Best first."""
    gain: float
    """The tokens that they are expected to yield beyond their opportunity cost."""


class Sizer:
    """One step's draft trees, and the rule that says which of their nodes pay for their time.

    Proposers add nodes to `trees`, and ask it whether further drafting would pay.
    """

    def __init__(self, batch: Batch, costs: CostCurve, speedup: float, fixed: bool) -> None:
        sequences = batch.scheduled_tokens
        self.trees = {sequence: DraftTree(sequence.tokens[-1]) for sequence in sequences if sequence.speculates}
        self.fixed = fixed
        """Whether every node is verified, whatever it costs. Time then counts as free."""
        self.prefilling = not all(sequence.decoding for sequence in sequences)
        """Whether prompts are being computed, so that more sequences will soon be decoding."""
        self._costs = costs
        self._max_nodes = min(batch.spare_tokens, MAX_TREE_NODES * len(self.trees))
        self._known_tokens = sum(sequences.values())
        self._pass_without_drafts_s = costs.seconds(PassSize(self._known_tokens, 0, 0))
        self._token_values = token_values([each for each in (*sequences, *batch.deferred) if each.decoding])
        self._cost_by_count = [0.0]
        keys = sum(sequence.slots for sequence in self.trees)
        self._mean_context_len = keys // max(1, len(self.trees))

        decoding = len(self.trees) + len(batch.deferred)
        keys += sum(sequence.slots for sequence in batch.deferred)
        self.plain_tokens_per_s = 0 if fixed else decoding / costs.seconds(PassSize(decoding, keys, keys))
        self.tokens_per_s = speedup * self.plain_tokens_per_s
        """The opportunity cost of time."""
        self.min_probability = 0 if fixed else max(_MIN_PROBABILITY, self._least_cost_per_node())
        """No less likely node can pay for its verification."""

    @property
    def has_room(self) -> bool:
        """Whether any node could pay. In a large batch, not even a certain one does."""
        return self.min_probability < 1

    def candidates(self) -> list[Candidate]:
        """The draft nodes so far that may pay."""
        return [
            Candidate(probability, sequence, node)
            for sequence, tree in self.trees.items()
            for node, probability in enumerate(tree.probabilities)
            if node != ROOT and probability >= self.min_probability
        ]

    def coverage(self, candidates: list[Candidate]) -> dict[tuple[Sequence, int], float]:
        """For each sequence and depth, the probability that one of the candidates at that depth is accepted."""
        coverage: dict[tuple[Sequence, int], float] = {}
        for probability, sequence, node in candidates:
            key = (sequence, self.trees[sequence].depths[node])
            coverage[key] = coverage.get(key, 0) + probability
        return coverage

    def select(self, candidates: list[Candidate]) -> Selection:
        """The candidates with the largest gain. A parent is at least as likely as its children, so it ranks first."""
        ranked = sorted(candidates, key=self._expected_value, reverse=True)[: self._max_nodes]
        totals = accumulate(map(self._expected_value, ranked), initial=0.0)
        gain, count = max((total - self._cost_tokens(count), count) for count, total in enumerate(totals))
        return Selection(ranked[:count], gain)

    def proposal(self) -> Proposal:
        selected = self.select(self.candidates()).candidates
        return Proposal(self.trees, [(sequence, node) for _, sequence, node in selected])

    def _expected_value(self, candidate: Candidate) -> float:
        return candidate.probability * self._token_values[candidate.sequence]

    def _least_cost_per_node(self) -> float:
        counts = [count for count in (1, 4, 16, 64) if count <= max(1, self._max_nodes)]
        return min(self._raw_cost_tokens(count) / count for count in counts)

    def _cost_tokens(self, count: int) -> float:
        """The opportunity cost of verifying `count` nodes. It never falls as they grow, though a noisy curve may."""
        known = self._cost_by_count
        while len(known) <= count:
            known.append(max(known[-1], self._raw_cost_tokens(len(known))))
        return known[count]

    def _raw_cost_tokens(self, count: int) -> float:
        pass_s = self._costs.seconds(PassSize(self._known_tokens + count, 0, self._mean_context_len * count))
        return self.tokens_per_s * (pass_s + count * _HOST_S_PER_NODE - self._pass_without_drafts_s)


def token_values(sequences: list[Sequence]) -> dict[Sequence, float]:
    """What one token of each sequence counts for. It is never above 1, so that the batch as a whole still gains.

    weight = min(8, 1 + 4 * (lag beyond half a token and 3% of the output))
    value = min(1, weight / mean weight)
    """
    weights = []
    for sequence in sequences:
        excess = sequence.lag_tokens - _TOLERATED_LAG_TOKENS - _TOLERATED_LAG_SHARE * sequence.output_tokens
        weights.append(min(MAX_LAG_WEIGHT, 1 + _WEIGHT_PER_LAG_TOKEN * max(0, excess)))
    mean = sum(weights) / max(1, len(weights))
    return {sequence: min(1, weight / mean) for sequence, weight in zip(sequences, weights, strict=True)}

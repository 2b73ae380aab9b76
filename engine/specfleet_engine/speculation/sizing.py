"""Chooses the draft nodes that are worth verifying, by goodput.

A node is expected to yield as many tokens as its probability of being accepted. Time spent on it has an opportunity
cost: the tokens that the engine would otherwise have made, at its recent rate. So for a set of nodes,

    gain = sum(probability * token value) - tokens_per_s * (pass time with them - pass time without them)

Taking the set with the largest gain gives the highest goodput in the long run. The rate is never below plain
decoding's, so no step is expected to be slower than plain decoding.

`neighbours` sets the token values, and bounds the time that drafts may add.
"""

import ctypes
import math
from typing import NamedTuple

import numpy as np

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.host.library import Prices, host, writable
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.scheduling.batch import Batch, Proposal
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.speculation.neighbours import allowance
from specfleet_engine.util.arrays import Floats, Ints, ints

_HOST_S_PER_NODE = 2e-6
HOST_S_PER_SEQUENCE = 1e-5
"""What the host spends on each sequence that the draft is called for, beside the passes."""
_MIN_PROBABILITY = 0.02
"""A less likely node is never verified, however cheap that would be."""
_SAMPLE_COUNTS = (1, 4, 16, 64)
"""The least cost of a node is taken from these numbers of nodes, since a curve is noisy from one to the next."""
_NO_VALUES = np.zeros(0)


class Outlook(NamedTuple):
    """What drafting for each sequence of the batch is expected to bring."""

    acceptance: Floats
    net_acceptance: Floats
    """The same, less the cost of a catch-up in tokens for each step."""
    max_depths: Ints
    """None is negative."""


class Selection(NamedTuple):
    nodes: Ints
    """Best first. The expected ones are numbered after those of the forest."""
    gain: float
    """The tokens that they are expected to yield beyond their opportunity cost."""


class Sizer:
    """One step's draft trees, and the rule that says which of their nodes pay for their time.

    Proposers add nodes to `forest`, and ask it whether further drafting would pay.
    """

    def __init__(self, batch: Batch, costs: CostCurve, *, speedup: float, fixed: bool, objective_s: float = 0) -> None:
        state = batch.state
        self.state = state
        self.sequences = state.sequences
        self.forest = DraftForest(state.root_tokens)
        self.speculating: list[int] = state.speculates.nonzero()[0].tolist()
        """The sequences that may have drafts. A sequence's index in the batch is also its root."""
        self.fixed = fixed
        """Whether every node is verified, whatever it costs. Time then counts as free."""
        self.drafting_s = 0.0
        """The time of the draft's passes so far, by its cost curve. Proposers add to it."""
        self.busy = False
        """Whether a proposer has begun work that it must go on with in the next step, even if no node comes of it."""
        self.catching_up = False
        """Whether the draft reads prompts in this step. That time is prefill, so it counts as nobody's lag."""
        self.late = False
        """Whether a request has fallen behind an objective that it can still meet."""
        keys = int(costs.windows.attended(state.slots) @ state.speculates)
        mean_context_len = keys // len(self.speculating)
        decoding = len(self.speculating) + len(batch.deferred)
        keys += batch.deferred_keys(costs.windows)
        self.plain_step_s = costs.seconds(PassSize(decoding, keys, keys))
        self.plain_tokens_per_s = 0 if fixed else decoding / self.plain_step_s
        self.tokens_per_s = speedup * self.plain_tokens_per_s
        """The opportunity cost of time."""

        self.token_values = np.ones(len(self.sequences))
        self._prices = Prices(
            target=costs.pack(),
            token_values=self.token_values.tobytes(),
            known_tokens=state.known_tokens,
            mean_context_len=mean_context_len,
            max_nodes=min(batch.spare_tokens, MAX_TREE_NODES * len(self.speculating)),
            fixed=fixed,
            node_host_s=_HOST_S_PER_NODE,
            sequence_host_s=HOST_S_PER_SEQUENCE,
            tokens_per_s=self.tokens_per_s,
            spare_s=math.inf,
        )
        self.min_probability = 0 if fixed else max(_MIN_PROBABILITY, self.tokens_per_s * self._least_node_s())
        """No less likely node can pay for its verification."""
        self._prices.min_probability = self.min_probability
        if self.has_room and not fixed and np.count_nonzero(state.decoding) + len(batch.deferred) > 1:
            self._mind_neighbours(batch, objective_s)

    @property
    def has_room(self) -> bool:
        """Whether any node could pay. In a large batch, not even a certain one does."""
        return self.min_probability < 1

    @property
    def draft_has_worked(self) -> bool:
        return bool(self.drafting_s or self.busy or self.catching_up)

    def coverage(self, depth: int) -> Floats:
        """For each sequence, the probability that one of its nodes at this depth that may pay is accepted."""
        forest = self.forest
        counted = (forest.depths == depth) & (forest.probabilities >= self.min_probability)
        return np.bincount(forest.owners, forest.probabilities * counted).astype(float)

    def select(self, expected: Floats = _NO_VALUES, drafting_s: float = 0) -> Selection:
        """The nodes with the largest gain, if `drafting_s` more were spent on drafting some that are `expected`.

        Those are given by their values: the probability of each, times its sequence's token value.
        """
        candidates = np.empty((len(self.forest) + len(expected), 2), np.int64)
        gain = ctypes.c_double()
        count = host().specfleet_select(
            self._prices,
            self.forest.struct,
            expected.tobytes(),
            len(expected),
            self.drafting_s + drafting_s,
            writable(candidates),
            gain,
        )
        return Selection(candidates[:count, 1], gain.value)

    def choose_depths(self, draft_costs: CostCurve, outlook: Outlook, beam: int) -> tuple[Ints, float]:
        """How deep a beam search would pay for each sequence, and how long it would take."""
        candidates = np.empty((len(self.forest) + 2 * int(outlook.max_depths.sum()), 2), np.int64)
        depths = np.empty(len(self.sequences), np.int64)
        drafting_s = host().specfleet_choose_depths(
            self._prices,
            self.forest.struct,
            draft_costs.pack(),
            beam,
            outlook.acceptance.tobytes(),
            outlook.net_acceptance.tobytes(),
            outlook.max_depths.tobytes(),
            draft_costs.windows.attended(self.state.slots).tobytes(),
            writable(candidates),
            writable(depths),
        )
        return depths, drafting_s

    def proposal(self) -> Proposal:
        return Proposal(self.forest, self.select().nodes)

    def _least_node_s(self) -> float:
        counts = [count for count in _SAMPLE_COUNTS if count <= self._prices.max_nodes]
        return float(
            min([host().specfleet_verify_seconds(self._prices, count) / count for count in counts], default=math.inf)
        )

    def _mind_neighbours(self, batch: Batch, objective_s: float) -> None:
        state = self.state
        decoding = state.decoding.nonzero()[0]
        sequences = [self.sequences[index] for index in decoding.tolist()] if state.prefilling else self.sequences
        output_tokens = np.concatenate(
            (state.output_tokens[decoding], ints(each.output_tokens for each in batch.deferred))
        )
        token_values, self._prices.spare_s, self.late = allowance(
            [*sequences, *batch.deferred],
            output_tokens,
            plain_step_s=self.plain_step_s,
            objective_s=objective_s,
            now=batch.started_at,
        )
        self.token_values[decoding] = token_values[: len(decoding)]
        self._prices.token_values = self.token_values.tobytes()

"""The proposer that runs Medusa's heads."""

import math

import numpy as np

from specfleet_engine.kernels.forward_batch import Choices, ForwardBatch, SequenceSlice
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.draft_model import Frontier
from specfleet_engine.speculation.proposers.head import HeadProposer, HeadRunner
from specfleet_engine.speculation.proposers.hidden_states import RecentStates
from specfleet_engine.speculation.proposers.probe import PROBE_TOKENS
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING
from specfleet_engine.speculation.sizing import Outlook, Sizer
from specfleet_engine.util.stats import Stats


class _NoCache(DraftCache):
    """Medusa's heads hold no KV, so they never have a backlog and are never short of pages."""

    def backlog(self, sequence: Sequence, uncached: int = 1) -> int:
        return 0

    def reserve(self, sequence: Sequence, tokens: int, headroom_pages: int, uncached: int = 1) -> bool:
        return True


class MedusaProposer(HeadProposer):
    """Expands the nodes at depth `i` with head `i`, always from the target's latest hidden state."""

    def __init__(self, runners: list[HeadRunner], target_states: RecentStates, pool: PagePool, stats: Stats) -> None:
        super().__init__(runners[0], pool, stats)
        self.cache = _NoCache(self.runner, pool)
        self._runners = runners
        self._target_states = target_states.by_sequence
        for runner in runners:
            runner.costs = self.runner.costs  # the heads have one shape, so all their passes correct one curve

    def forget(self, sequence: Sequence) -> None:
        self._target_states.pop(sequence, None)
        super().forget(sequence)

    def _reserve_probe(self, sequence: Sequence) -> int:
        max_count = min(PROBE_TOKENS, self.runner.max_tokens)
        count = min(max_count, len(self._target_states[sequence]) - 1)
        return count if count >= self._min_probe_tokens(sequence, max_count) else 0

    def _probe_sequence(self, sequence: Sequence, count: int) -> bool:
        """Probes the first head."""
        states = self._target_states[sequence]
        end = len(sequence.tokens) - 1
        self._runners[0].input_states += list(states)[-count - 1 : -1]
        predicted = self.runner.run(
            ForwardBatch.of([self._blank_slice(sequence, list(range(end - count, end)))]), BRANCHING
        )
        self._count_probe(self._acceptance(sequence), predicted, sequence.tokens[-count:])
        self._drop_used_states(sequence)
        return True

    def _outlook(self, sizer: Sizer) -> Outlook:
        outlook = super()._outlook(sizer)
        # A sequence has no state if it has resumed from the prefix cache, and made no token here yet.
        heads = [len(self._runners) if self._target_states.get(sequence) else 0 for sequence in sizer.sequences]
        return outlook._replace(max_depths=np.minimum(outlook.max_depths, heads))

    def _predict(self, sizer: Sizer, frontier: Frontier) -> Choices:
        """Gives each node a row of its own, since a request's logits processor depends on the node's path."""
        depth = next(sizer.forest.depths.item(nodes[0]) for nodes in frontier.values())
        runner = self._runners[depth]
        slices = []
        for root, nodes in frontier.items():
            sequence = sizer.sequences[root]
            runner.input_states += [self._target_states[sequence][-1]] * len(nodes)
            position = len(sequence.tokens) - 1 + depth
            slices.append(self._blank_slice(sequence, [position] * len(nodes)))
        return runner.run(ForwardBatch.of(slices), 1 if sizer.fixed else BRANCHING, self._logits_hook(sizer, frontier))

    def _keep_accepted(self, sequence: Sequence, slots: list[int]) -> None:
        self._drop_used_states(sequence)

    def _drop_used_states(self, sequence: Sequence) -> None:
        """Keeps only the latest hidden state, so that a probe does not count the same trials again."""
        states = self._target_states[sequence]
        while len(states) > 1:
            states.popleft()

    def _blank_slice(self, sequence: Sequence, positions: list[int]) -> SequenceSlice:
        """A slice that only says how to sample at these positions. A head reads neither its tokens nor its pages."""
        zeros = [0] * len(positions)
        return SequenceSlice(
            pages=[0] * math.ceil(len(positions) / self.runner.page_tokens),
            start=0,
            tokens=zeros,
            positions=zeros,
            context_len=len(positions),
            masks=[],
            sampling_metadata=[sequence.sampling_metadata(position) for position in positions],
        )

"""The proposer that runs an EAGLE-3 head."""

from itertools import chain

import torch

from specfleet_engine.kernels.forward_batch import Choices, SequenceSlice
from specfleet_engine.kv.pool import CachedPages, PagePool, PageTable
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.draft_model import Frontier
from specfleet_engine.speculation.proposers.head import HeadProposer, HeadRunner
from specfleet_engine.speculation.proposers.hidden_states import PagedStates
from specfleet_engine.speculation.proposers.tree_growth import TreeGrowth
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.stats import Stats


class _EagleCache(DraftCache):
    """The head's KV. It pairs each token with the target's hidden state at the position before.

    The first token has no such state, so it counts as dropped. A table with a dropped token shares no pages, but
    computing a cached prefix again costs only the head's one layer.
    """

    def __init__(self, runner: HeadRunner, target_states: PagedStates, pool: PagePool, stats: Stats) -> None:
        super().__init__(runner, pool, stats)
        self._input_states = runner.input_states
        self._target_states = target_states

    def advance(self, sequence: Sequence, end: int, sampled_rows: int) -> SequenceSlice:
        first = self.tables[sequence].num_computed_tokens
        self._input_states += self._target_states.read(sequence.kv, first - 1, end - 1)
        return super().advance(sequence, end, sampled_rows)

    def _cached_prefix(self, sequence: Sequence, uncached: int) -> CachedPages:
        return CachedPages([], 1)

    def _slide_window(self, sequence: Sequence, table: PageTable) -> None:
        table.dropped = 1


class EagleProposer(HeadProposer):
    """Feeds the head the target's hidden states for known tokens, and its own output for a draft node's parent."""

    def __init__(
        self, runner: HeadRunner, outputs: torch.Tensor, target_states: PagedStates, *, pool: PagePool, stats: Stats
    ) -> None:
        """Each of the head's passes leaves its hidden states in `outputs`, as [sampled rows, hidden]."""
        super().__init__(runner, pool, stats)
        self.cache = _EagleCache(runner, target_states, pool, stats)
        self._input_states = runner.input_states
        self._pass_outputs = outputs
        self._node_outputs: dict[int, torch.Tensor] = {}
        """The head's hidden state at each node that it has expanded in this step."""

    def _reserve(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        """Leaves out the nodes whose parents have no output yet."""
        parents = sizer.forest.parents
        expanded = sizer.forest.expanded
        ready = {
            root: [node for node in nodes if node == root or expanded[parents[node]]]
            for root, nodes in frontier.items()
        }
        return super()._reserve(sizer, ready)

    def _predict(self, sizer: Sizer, frontier: Frontier) -> Choices:
        if not sizer.forest.expanded.any():
            self._node_outputs.clear()
        choices = super()._predict(sizer, frontier)
        outputs = self._pass_outputs[: len(choices.tokens)].clone().split(1)
        self._node_outputs.update(zip(chain(*frontier.values()), outputs, strict=True))
        return choices

    def _slice(self, growth: TreeGrowth, root: int, nodes: list[int]) -> SequenceSlice:
        seq_slice = super()._slice(growth, root, nodes)
        self._input_states += [self._node_outputs[growth.forest.parents.item(node)] for node in nodes if node != root]
        return seq_slice

    def _keep_accepted(self, sequence: Sequence, slots: list[int]) -> None:
        """Keeps no draft node. The head computes the accepted tokens again, now from the target's hidden states."""
        self.cache.keep(sequence, [])

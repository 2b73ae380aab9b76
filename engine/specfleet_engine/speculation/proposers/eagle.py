"""The proposer that runs an EAGLE-3 head."""

import torch

from specfleet_engine.kernels.forward_batch import SequenceSlice, TopK
from specfleet_engine.kernels.interface import KvCache, ModelBackend
from specfleet_engine.kv.pool import CachedPages, PagePool, PageTable
from specfleet_engine.models.eagle import Eagle
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.draft_model import Frontier
from specfleet_engine.speculation.proposers.head import HeadProposer, HeadRunner
from specfleet_engine.speculation.proposers.hidden_states import PagedStates
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.speculation.tree import Tree
from specfleet_engine.util.stats import Stats


class _EagleCache(DraftCache):
    """A token goes with the target's state at the position before. The first has none, so it counts as dropped.

    A table that has dropped a token shares no pages. Reading a cached prefix again costs only the head's one layer.
    """

    def __init__(self, runner: HeadRunner, states: PagedStates, pool: PagePool, stats: Stats) -> None:
        super().__init__(runner, pool, stats)
        self._inputs, self._states = runner.states, states

    def advance(self, sequence: Sequence, end: int, sampling_metadata: int) -> SequenceSlice:
        self._inputs += self._states.read(sequence.kv, self.tables[sequence].num_computed_tokens - 1, end - 1)
        return super().advance(sequence, end, sampling_metadata)

    def _found(self, sequence: Sequence, fresh: int) -> CachedPages:
        return CachedPages([], 1)

    def _slide(self, sequence: Sequence, table: PageTable) -> None:
        table.dropped = 1


class EagleProposer(HeadProposer):
    def __init__(
        self,
        head: Eagle,
        states: PagedStates,
        kernels: ModelBackend,
        cache: KvCache,
        tokens: int,
        pool: PagePool,
        stats: Stats,
    ) -> None:
        runner = HeadRunner(head, kernels, cache, tokens)
        super().__init__(runner, pool, stats)
        self.cache = _EagleCache(runner, states, pool, stats)
        self._inputs, self._fresh = runner.states, head.outputs
        self._outputs: dict[Sequence, dict[int, torch.Tensor]] = {}
        """For each of this step's nodes that the head has seen."""

    def forget(self, sequence: Sequence) -> None:
        self._outputs.pop(sequence, None)
        super().forget(sequence)

    def _fit(self, frontier: Frontier, headroom_pages: int) -> Frontier:
        ready = {}
        for sequence, nodes in frontier.items():
            state = self._states[sequence]
            assert state.tree
            ready[sequence] = [node for node in nodes if not node or state.tree.parents[node] in state.guesses]
        return super()._fit(ready, headroom_pages)

    def _choose(self, sizer: Sizer, frontier: Frontier) -> list[list[TopK]]:
        results = super()._choose(sizer, frontier)
        outputs = iter(self._fresh[: sum(map(len, results))].clone().split(1))
        for sequence, nodes in frontier.items():
            self._outputs.setdefault(sequence, {}).update(zip(nodes, outputs, strict=False))
        return results

    def _span(self, sequence: Sequence, tree: Tree, nodes: list[int]) -> SequenceSlice:
        seq_slice = super()._span(sequence, tree, nodes)
        self._inputs += [self._outputs[sequence][tree.parents[node]] for node in nodes if node]
        return seq_slice

    def _keep(self, sequence: Sequence, nodes: list[int]) -> None:
        """None of them: the head reads the accepted tokens again, now with the target's states."""
        del self._outputs[sequence]
        self.cache.keep(sequence, [])

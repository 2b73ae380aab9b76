"""The proposer that runs Medusa's heads."""

from collections.abc import Sequence as Listed

from specfleet_engine.kernels.forward_batch import SequenceSlice, TopK
from specfleet_engine.kernels.interface import KvCache, ModelBackend
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.models.medusa import MedusaHead
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.base import WIDTH, guess_of
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.draft_model import Frontier
from specfleet_engine.speculation.proposers.head import HeadProposer, HeadRunner
from specfleet_engine.speculation.proposers.hidden_states import RecentStates
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.stats import Stats


class _NoCache(DraftCache):
    """The heads hold no KV, so they are never behind and never short of room."""

    def backlog(self, sequence: Sequence, fresh: int = 1) -> int:
        return 0

    def grow(self, sequence: Sequence, slots: int, headroom_pages: int, fresh: int = 1) -> bool:
        return True


class MedusaProposer(HeadProposer):
    def __init__(
        self,
        heads: Listed[MedusaHead],
        states: RecentStates,
        kernels: ModelBackend,
        cache: KvCache,
        tokens: int,
        pool: PagePool,
        stats: Stats,
    ) -> None:
        self._runners, self._recent = [HeadRunner(head, kernels, cache, tokens) for head in heads], states.of
        super().__init__(self._runners[0], pool, stats)
        self.cache = _NoCache(self.runner, pool)
        for runner in self._runners:
            runner.costs = self.runner.costs

    def forget(self, sequence: Sequence) -> None:
        self._recent.pop(sequence, None)
        super().forget(sequence)

    def replay(self, sequence: Sequence, most: int) -> bool:
        """By the first head."""
        states, end, most = self._recent[sequence], len(sequence.tokens) - 1, min(most, self.runner.max_tokens)
        if (count := min(most, len(states) - 1)) < self._least_replay(sequence, most):
            return False
        self._runners[0].states += list(states)[-count - 1 : -1]
        (rows,) = self.runner.run([self._blank(sequence, range(end - count, end))], WIDTH)
        for choices, token in zip(rows, sequence.tokens[-count:], strict=True):
            self._count(self._state(sequence), guess_of(choices, {}), token)
        self._keep(sequence, [])
        return True

    def _prospect(self, sequence: Sequence, sizer: Sizer) -> tuple[float, int]:
        """A request that resumes from the prefix cache has no state until its first token here."""
        rate, deepest = super()._prospect(sequence, sizer)
        return rate, min(deepest, len(self._runners)) if self._recent[sequence] else 0

    def _choose(self, sizer: Sizer, frontier: Frontier) -> list[list[TopK]]:
        """Each node has a row, since a request's rules depend on its path."""
        depth = next(sizer.trees[sequence].depths[nodes[0]] for sequence, nodes in frontier.items())
        runner, forward_batch = self._runners[depth], []
        for sequence, nodes in frontier.items():
            runner.states += [self._recent[sequence][-1]] * len(nodes)
            forward_batch.append(self._blank(sequence, [len(sequence.tokens) - 1 + depth] * len(nodes)))
        return runner.run(forward_batch, 1 if sizer.fixed else WIDTH, self._edits(sizer, frontier))

    def _keep(self, sequence: Sequence, nodes: list[int]) -> None:
        """Only the last state, so that a probe does not count the same guesses again."""
        while len(self._recent[sequence]) > 1:
            self._recent[sequence].popleft()

    def _blank(self, sequence: Sequence, positions: Listed[int]) -> SequenceSlice:
        """A head reads neither its tokens nor its pages."""
        zeros, pages = [0] * len(positions), [0] * -(-len(positions) // self.runner.page_tokens)
        return SequenceSlice(
            pages, 0, zeros, zeros, len(zeros), [], [sequence.sampling_metadata(position) for position in positions]
        )

"""The proposer that gets its trees from a pool of draft workers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from specfleet_api.policy import Policy
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.kernels.forward_batch import Choices, TopK
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import MovingAverage
from specfleet_engine.speculation.proposers.base import BaseDraftProposer
from specfleet_engine.speculation.proposers.probe import MAX_PAUSE_S, MIN_PAUSE_S, PROBE_TOKENS, ProbeTimer
from specfleet_engine.speculation.remote.protocol import DraftNode, RequestKind, WorkerConnection
from specfleet_engine.speculation.remote.worker_handle import DraftSpec, PendingRequest, WorkerHandle
from specfleet_engine.speculation.remote.worker_pool import WorkerPool
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.arrays import ints
from specfleet_engine.util.stats import Stats

_NO_ROOM_BACKOFF_TOKENS = 32
"""After a worker has had no room for a sequence, the sequence decodes this many tokens before it tries again."""
_MIN_OVERLAP_SPEEDUP = 1.05
"""The batch is split into halves only if that is expected to be this many times as fast."""
_PROBE_TIME_SHARE = 0.05
"""The share of a worker's time. A remote probe costs the engine nothing."""
_MIN_PROBE_TOKENS = 8


@dataclass
class _Assignment:
    """The worker that keeps a sequence's draft KV."""

    worker: WorkerHandle
    request: PendingRequest | None = None
    """The last request for the sequence, until its response has been used."""

    @property
    def idle(self) -> bool:
        return not self.request and not self.worker.overdue


class RemoteProposer(BaseDraftProposer):
    """Gets each sequence's whole tree in one round trip, and never waits for a worker beyond a deadline."""

    def __init__(
        self, connections: Callable[[], Collection[WorkerConnection]], target_costs: CostCurve, stats: Stats
    ) -> None:
        super().__init__(stats, ProbeTimer(_PROBE_TIME_SHARE))
        self.pool = WorkerPool(connections)
        self._target_costs = target_costs
        self._assignments: dict[Sequence, _Assignment] = {}
        self._backoff_until: dict[Sequence, int] = {}
        """The output length at which each sequence that found no room may try again."""
        self._deferred: list[Sequence] = []
        self._last_sizer: Sizer | None = None
        self._drafting_pays = False
        self._mean_levels = MovingAverage(prior=4, window=16)

    @property
    def costs(self) -> CostCurve | None:
        return next((worker.costs for worker in self.pool.workers.values()), None)

    def set_policy(self, policy: Policy) -> None:
        super().set_policy(policy)
        if not self.k:
            self._drafting_pays = False
            for sequence in list(self._assignments):
                self._unassign(sequence)

    def begin_step(self, scheduled: Collection[Sequence]) -> list[Sequence]:
        self._poll_workers()
        self._deferred = self._choose_deferred(scheduled)
        return self._deferred

    def _choose_deferred(self, scheduled: Collection[Sequence]) -> list[Sequence]:
        """Defers half of the batch if that is faster: workers then draft for one half while the other is verified."""
        already_drafted = {sequence for sequence in self._deferred if sequence in scheduled}
        ready = [sequence for sequence in scheduled if sequence not in already_drafted and self._is_ready(sequence)]
        deferred = ready if already_drafted else ready[: len(ready) // 2]
        total = len(already_drafted) + len(ready)
        smaller_half = min(len(deferred), total - len(deferred))
        balanced = bool(deferred) and total <= 3 * smaller_half + 1
        if balanced and self._drafting_pays and self._faster_in_halves(total, self._assignments[deferred[0]]):
            return deferred
        return []

    def propose(self, sizer: Sizer) -> bool:
        """Requests one draft tree for each sequence from the pool. It runs at most once a step."""
        if not self.k or self._last_sizer is sizer:
            return False
        self._last_sizer = sizer
        specs = self._draft_specs([sizer.sequences[root] for root in sizer.speculating], sizer)
        self._drafting_pays = self._round_trip_pays(sizer, specs)
        if self._drafting_pays:
            sizer.busy = True
            self._send(specs, sizer)
            self._send(self._draft_specs(self._deferred, sizer), sizer)
        added = False
        for root in sizer.speculating:
            nodes = self._wait_for_tree(sizer.sequences[root])
            if nodes:
                self._add_to_tree(root, nodes, sizer)
                added = True
        return added

    def probe(self, sizer: Sizer, drafted: bool) -> None:
        """Sends a probe to a worker. Nothing waits for its response."""
        if drafted:
            self.probe_timer.pause(MIN_PAUSE_S)
            return
        if not (self._probes_in_fallback or self.k) or not self.probe_timer.due:
            return
        for sequence in sorted(
            (sizer.sequences[root] for root in sizer.speculating), key=lambda sequence: len(sequence.tokens)
        ):
            assignment = self._assignments.get(sequence)
            sent_tokens = assignment.worker.sent_tokens[sequence] if assignment else 0
            unseen_output = min(sequence.output_tokens, len(sequence.tokens) - sent_tokens)
            if unseen_output < _MIN_PROBE_TOKENS:
                continue
            assignment = self._assign(sequence)
            if assignment and assignment.idle:
                self._acceptance(sequence)  # so that the probe's trials count for it
                spec = DraftSpec(depth=min(unseen_output, PROBE_TOKENS), acceptance=0)
                assignment.request = assignment.worker.send(RequestKind.PROBE, {sequence: spec})
                self.probe_timer.pause(MAX_PAUSE_S)  # until the response says how long it took
                return

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._unassign(sequence)
        self._backoff_until.pop(sequence, None)

    def _poll_workers(self) -> None:
        """Takes in the responses that have arrived, and moves sequences off the workers that are no longer fit."""
        for request in self.pool.poll():
            if request.kind == RequestKind.DRAFT:
                self._mean_levels.add(request.levels)
            else:
                self._finish_prefill_or_probe(request)
        retained = self.pool.retained()
        for sequence, assignment in list(self._assignments.items()):
            if assignment.worker not in retained:
                self._unassign(sequence)

    def _finish_prefill_or_probe(self, request: PendingRequest) -> None:
        for sequence, nodes in (request.trees or {}).items():
            # The reply may have ended meanwhile. Its trials then count only for the engine's rate.
            end = request.lengths[sequence]
            tokens = sequence.tokens[max(0, end - len(nodes)) : end]
            if tokens:
                predicted = Choices.of(_narrowed([node.top_k for node in nodes[: len(tokens)]]))
                self._count_probe(self._acceptances.get(sequence), predicted, tokens)
            assignment = self._assignments.get(sequence)
            if assignment and assignment.request is request:
                assignment.request = None
            if not self.k:
                self._unassign(sequence)
        if request.kind == RequestKind.PROBE:
            self.probe_timer.record(request.sent_at, request.worker_s)

    def _is_ready(self, sequence: Sequence) -> bool:
        """Whether a worker could draft for the sequence at once."""
        assignment = self._assignments.get(sequence)
        return bool(sequence.speculates and assignment and assignment.idle and assignment.worker.is_caught_up(sequence))

    def _assign(self, sequence: Sequence) -> _Assignment | None:
        """The sequence's assignment. If it has none, it gets the least loaded worker, if any can take it."""
        if sequence not in self._assignments and sequence.output_tokens >= self._backoff_until.get(sequence, 0):
            worker = self.pool.least_loaded(sequence)
            if worker:
                self._assignments[sequence] = _Assignment(worker)
                worker.assign(sequence)
        return self._assignments.get(sequence)

    def _unassign(self, sequence: Sequence) -> None:
        assignment = self._assignments.pop(sequence, None)
        if assignment:
            assignment.worker.forget(sequence)

    def _draft_specs(self, sequences: list[Sequence], sizer: Sizer) -> dict[Sequence, DraftSpec]:
        """How to draft for each sequence whose first draft token could pay."""
        specs = {}
        for sequence, acceptance in zip(sequences, self._acceptance_rates(sequences).tolist(), strict=True):
            spec = DraftSpec(min(self.k, sequence.max_depth), acceptance)
            if spec.depth > 0 and spec.acceptance >= sizer.min_probability:
                specs[sequence] = spec
        return specs

    def _round_trip_pays(self, sizer: Sizer, specs: dict[Sequence, DraftSpec]) -> bool:
        """Whether chains of some depth are expected to gain more than the wait for them costs.

        A chain's token at depth d is taken to be accepted with probability acceptance ** d.
        """
        worker = self.pool.slowest()
        if not (worker and specs):
            return False
        if sizer.fixed:
            return True
        depths, rates = np.array([specs.get(sequence, (0, 0)) for sequence in sizer.sequences]).T
        values = np.zeros(0)
        gain_without = sizer.select().gain
        for level in range(1, self.k + 1):
            expected = rates**level * (level <= depths)
            if expected.max() < sizer.min_probability:
                break
            values = np.concatenate((values, expected * (1 - sizer.coverage(level)) * sizer.token_values))
            wait_s = worker.round_trip_s(len(specs), level)
            if sizer.select(values, wait_s).gain - gain_without > sizer.tokens_per_s * wait_s:
                return True
        return False

    def _faster_in_halves(self, sequences: int, assignment: _Assignment) -> bool:
        """Compares 2 * max(verify half, draft half) with (verify all + draft all)."""
        levels = self._mean_levels.value

        def verify_s(count: int) -> float:
            return self._target_costs.seconds(PassSize(round(count * (1 + levels)), 0, 0))

        half = (sequences + 1) // 2
        in_halves_s = 2 * max(verify_s(half), assignment.worker.round_trip_s(half, levels))
        whole_s = verify_s(sequences) + assignment.worker.round_trip_s(sequences, levels)
        return _MIN_OVERLAP_SPEEDUP * in_halves_s < whole_s

    def _send(self, specs: dict[Sequence, DraftSpec], sizer: Sizer) -> None:
        """Sends each worker one request to draft, and one to prefill the sequences on which it is far behind."""
        groups: dict[tuple[WorkerHandle, RequestKind], dict[Sequence, DraftSpec]] = {}
        for sequence, spec in specs.items():
            assignment = self._assign(sequence)
            if assignment and assignment.idle:
                kind = RequestKind.DRAFT if assignment.worker.is_caught_up(sequence) else RequestKind.PREFILL
                groups.setdefault((assignment.worker, kind), {})[sequence] = spec
        for (worker, kind), group in groups.items():
            request = worker.send(kind, group, sizer.min_probability, sizer.tokens_per_s)
            for sequence in group:
                self._assignments[sequence].request = request

    def _wait_for_tree(self, sequence: Sequence) -> list[DraftNode]:
        """The nodes that were requested for a sequence. There are none if they are late or out of date."""
        assignment = self._assignments.get(sequence)
        if not (assignment and assignment.request and assignment.request.kind == RequestKind.DRAFT):
            return []
        request = assignment.request
        assignment.request = None
        if assignment.worker.overdue or request.lengths[sequence] != len(sequence.tokens):
            return []
        if not assignment.worker.wait(request):
            self._stats.late_drafts += 1
            return []
        nodes = (request.trees or {}).get(sequence, [])
        if not nodes:
            self._unassign(sequence)
            self._backoff_until[sequence] = sequence.output_tokens + _NO_ROOM_BACKOFF_TOKENS
        return nodes

    def _add_to_tree(self, root: int, remote_nodes: list[DraftNode], sizer: Sizer) -> None:
        """Repeats the worker's expansions on the sequence's own tree. It skips any node that does not fit there."""
        forest = sizer.forest
        growth = self._growth_of(sizer)
        max_depth = min(self.k, sizer.sequences[root].max_depth)
        local_nodes = {0: root}  # by their indexes in the worker's list
        for index, (parent, token, top_k) in enumerate(remote_nodes):
            child = forest.child(local_nodes[parent], token) if index and parent in local_nodes else None
            if child:
                local_nodes[index] = child
            if index in local_nodes and forest.depths[local_nodes[index]] < max_depth:
                growth.expand(ints([local_nodes[index]]), Choices.of([top_k]), sizer.min_probability)


def _narrowed(rows: list[TopK]) -> list[TopK]:
    """Cuts the rows to one width. Only a faulty worker sends several."""
    width = min(len(row.tokens) for row in rows)
    return [TopK(row.tokens[:width], row.probabilities[:width]) for row in rows]

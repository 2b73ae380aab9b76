"""The proposer that asks draft workers: one round trip for a whole tree, and no wait beyond a deadline."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.scheduler import Batch
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Rate
from specfleet_engine.speculation.proposers.base import Guesser, State, guess_of
from specfleet_engine.speculation.proposers.probe import BURST_TRIALS
from specfleet_engine.speculation.remote.protocol import DraftNode, RequestKind, WorkerConnection
from specfleet_engine.speculation.remote.worker_handle import PendingRequest, WorkerHandle
from specfleet_engine.speculation.sizing import Node, Sizer
from specfleet_engine.util.stats import Stats

_ABANDON_S = 2
"""Sequences leave a worker that has been overdue for this long."""
_LAG, _LAG_S, _PARDON_S = 2, 0.005, 25
"""A step waits for every worker that it asks. So one that takes this many times the fastest, plus the seconds, gets no
sequences. It is tried again after the last figure.
"""
_NO_ROOM_TOKENS = 32
"""How long a sequence does without, once a worker has had no room for it."""
_STAGGER_GAIN = 1.05
_USUAL_LEVELS = 4
_PROBE_SHARE, _PROBE_PAUSES_S, _PROBE_TOKENS = 0.05, (1, 25), 8
"""A probe costs the target nothing, and takes this share of a worker's time."""


@dataclass
class _Seat:
    worker: WorkerHandle
    order: PendingRequest | None = None
    """The last one, until it has been used."""


class RemoteProposer(Guesser):
    def __init__(
        self, links: Callable[[], Collection[WorkerConnection]], target_costs: CostCurve, stats: Stats
    ) -> None:
        super().__init__(stats)
        self._links, self._target = links, target_costs
        self.workers: dict[WorkerConnection, WorkerHandle] = {}
        self._laggards: dict[WorkerHandle, float] = {}
        self._seats: dict[Sequence, _Seat] = {}
        self._barred: dict[Sequence, int] = {}
        self._resting: list[Sequence] = []
        self._turn: Sizer | None = None
        self._paying, self._levels, self._probe_at = False, Rate(4, 16), 0.0

    @property
    def costs(self) -> CostCurve | None:
        return next((worker.costs for worker in self.workers.values()), None)

    def set_depth(self, depth: int) -> None:
        if not depth:
            self._paying = False
            for sequence in list(self._seats):
                self._unseat(sequence)
        self.depth = depth

    def stagger(self, batch: Batch) -> None:
        """Starts a step. Where that is faster, half the batch rests and is drafted for while the other is verified."""
        self._tend()
        rested = {sequence for sequence in self._resting if sequence in batch.counts}
        others = [one for one in batch.counts if one.speculates and one not in rested and self._ready(one)]
        resting = others if rested else others[: len(others) // 2]
        count = len(rested) + len(others)
        balanced = resting and count <= 3 * min(len(resting), count - len(resting)) + 1
        faster = balanced and self._paying and self._faster_in_halves(count, self._seats[resting[0]].worker)
        self._resting = batch.resting = resting if faster else []
        for sequence in self._resting:
            del batch.counts[sequence]

    def propose(self, sizer: Sizer) -> bool:
        """Has one turn in a step."""
        if not self.depth or self._turn is sizer:
            return False
        self._turn = sizer
        wishes = self._wishes(sizer.trees, sizer)
        self._paying = self._pays(sizer, wishes)
        if self._paying:
            self._ask(wishes, sizer)
            self._ask(self._wishes(self._resting, sizer), sizer)
        added = False
        for sequence in sizer.trees:
            if rows := self._wait(sequence):
                self._graft(sequence, rows, sizer)
                added = True
        if added:
            self._probe_at = time.monotonic() + _PROBE_PAUSES_S[0]
        return added

    def probe(self, sequences: list[Sequence]) -> None:
        """Has a worker guess tokens that the target has drawn already. Nothing waits for it."""
        if time.monotonic() < self._probe_at:
            return
        for sequence in sorted(sequences, key=lambda one: len(one.tokens)):
            seat = self._seats.get(sequence)
            unread = min(sequence.output_tokens, len(sequence.tokens) - (seat.worker.sent[sequence] if seat else 0))
            if unread >= _PROBE_TOKENS and (seat := self._seat(sequence)) and not (seat.order or seat.worker.overdue):
                seat.order = seat.worker.ask(RequestKind.REPLAY, {sequence: (min(unread, BURST_TRIALS), 0)})
                self._probe_at = time.monotonic() + _PROBE_PAUSES_S[1]
                return

    def forget(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self._states.pop(sequence, None)
        self._barred.pop(sequence, None)

    def _tend(self) -> None:
        self.workers = {link: self.workers.get(link) or WorkerHandle(link) for link in self._links()}
        for worker in self.workers.values():
            for order in worker.answered():
                self._learn(order)
        now = time.monotonic()
        healthy = {one for one in self.workers.values() if not one.overdue or now < one.overdue.deadline + _ABANDON_S}
        self._find_laggards(now)
        for sequence, seat in list(self._seats.items()):
            if not (seat.worker.alive and seat.worker in healthy) or seat.worker in self._laggards:
                self._unseat(sequence)

    def _find_laggards(self, now: float) -> None:
        for worker, since in list(self._laggards.items()):
            if now - since > _PARDON_S:
                worker.presume_fast()
                del self._laggards[worker]
        times = {one: one.seconds(1, _USUAL_LEVELS) for one in self.workers.values() if one.alive and not one.overdue}
        limit_s = _LAG * min(times.values(), default=0) + _LAG_S
        self._laggards = {one: self._laggards.get(one, now) for one, seconds in times.items() if seconds > limit_s}

    def _usable(self) -> list[WorkerHandle]:
        return [one for one in self.workers.values() if one.alive and not one.overdue and one not in self._laggards]

    def _learn(self, order: PendingRequest) -> None:
        if order.kind == RequestKind.DRAFT:
            self._levels.add(order.levels)
            return
        for sequence, rows in (order.trees or {}).items():
            known, seat = order.known[sequence], self._seats.get(sequence)
            state = self._states.get(sequence) or State(Rate(self.rate, 1))  # the reply may have ended
            for row, token in zip(rows, sequence.tokens[known - len(rows) : known], strict=False):
                self._count(state, guess_of(row.choices, {}), token)
            if seat and seat.order is order:
                seat.order = None
            if not self.depth:
                self._unseat(sequence)
        if order.kind == RequestKind.REPLAY:
            self._probe_at = order.sent_at + sorted((*_PROBE_PAUSES_S, order.seconds / _PROBE_SHARE))[1]

    def _ready(self, sequence: Sequence) -> bool:
        seat = self._seats.get(sequence)
        return bool(seat and not seat.order and not seat.worker.overdue and seat.worker.knows(sequence))

    def _seat(self, sequence: Sequence) -> _Seat | None:
        if sequence not in self._seats and sequence.output_tokens >= self._barred.get(sequence, 0):
            able = (one for one in self._usable() if len(sequence.tokens) < one.max_len)
            if worker := min(able, key=_burden, default=None):
                self._seats[sequence] = _Seat(worker)
                worker.open(sequence)
        return self._seats.get(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        if seat := self._seats.pop(sequence, None):
            seat.worker.forget(sequence)

    def _wishes(self, sequences: Iterable[Sequence], sizer: Sizer) -> dict[Sequence, tuple[int, float]]:
        wishes = {one: (min(self.depth, one.max_depth), self._state(one).rate.value) for one in sequences}
        return {one: wish for one, wish in wishes.items() if wish[0] > 0 and wish[1] >= sizer.floor}

    def _pays(self, sizer: Sizer, wishes: dict[Sequence, tuple[int, float]]) -> bool:
        """Whether chains of some depth are expected to earn more than the round trip costs."""
        worker = max(self._usable(), key=lambda one: one.seconds(1, _USUAL_LEVELS), default=None)
        if not (worker and wishes) or sizer.fixed:
            return bool(worker and wishes)
        nodes = sizer.nodes()
        covered, without = sizer.covered(nodes), sizer.best(nodes)[1]
        for level in range(1, self.depth + 1):
            reach = {one: rate**level for one, (depth, rate) in wishes.items() if level <= depth}
            if max(reach.values(), default=0) < sizer.floor:
                break
            nodes += [
                Node(probability * (1 - covered.get((one, level), 0)), one, -level)
                for one, probability in reach.items()
            ]
            if sizer.best(nodes)[1] - without > sizer.price * worker.seconds(len(wishes), level):
                return True
        return False

    def _faster_in_halves(self, count: int, worker: WorkerHandle) -> bool:
        def verify_s(sequences: int) -> float:
            return self._target.seconds(PassSize(round(sequences * (1 + self._levels.value)), 0, 0))

        half = (count + 1) // 2
        in_halves_s = 2 * max(verify_s(half), worker.seconds(half, self._levels.value))
        return _STAGGER_GAIN * in_halves_s < verify_s(count) + worker.seconds(count, self._levels.value)

    def _ask(self, wishes: dict[Sequence, tuple[int, float]], sizer: Sizer) -> None:
        groups: dict[tuple[WorkerHandle, RequestKind], dict[Sequence, tuple[int, float]]] = {}
        for sequence, wish in wishes.items():
            if (seat := self._seat(sequence)) and not (seat.order or seat.worker.overdue):
                kind = RequestKind.DRAFT if seat.worker.knows(sequence) else RequestKind.READ
                groups.setdefault((seat.worker, kind), {})[sequence] = wish
        for (worker, kind), group in groups.items():
            order = worker.ask(kind, group, sizer.floor, sizer.price)
            for sequence in group:
                self._seats[sequence].order = order

    def _wait(self, sequence: Sequence) -> list[DraftNode]:
        seat = self._seats.get(sequence)
        if not (seat and (order := seat.order) and order.kind == RequestKind.DRAFT):
            return []
        seat.order = None
        if seat.worker.overdue or order.known[sequence] != len(sequence.tokens):
            return []
        if not seat.worker.wait(order):
            self._stats.late_drafts += 1
            return []
        if not (rows := (order.trees or {}).get(sequence, [])):
            self._unseat(sequence)
            self._barred[sequence] = sequence.output_tokens + _NO_ROOM_TOKENS
        return rows

    def _graft(self, sequence: Sequence, rows: list[DraftNode], sizer: Sizer) -> None:
        state, tree, deepest = self._state(sequence), sizer.trees[sequence], min(self.depth, sequence.max_depth)
        state.tree, nodes = tree, list[int | None]()
        for row in rows:
            parent = nodes[row.parent] if nodes else None
            node = 0 if not nodes else None if parent is None else tree.children[parent].get(row.token)
            nodes.append(node)
            if node is not None and tree.depths[node] < deepest:
                self._branch(state, tree, node, row.choices)


def _burden(worker: WorkerHandle) -> float:
    return (1 + len(worker.sent)) * worker.seconds(1, _USUAL_LEVELS)

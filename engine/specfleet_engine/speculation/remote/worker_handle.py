"""A target's account of one draft worker: what it has been sent, what it owes, and how long it takes."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from queue import Empty

from specfleet_api.generation import Sampling
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.remote.protocol import (
    DraftNode,
    DraftRequest,
    DraftResponse,
    RequestKind,
    SequenceDelta,
    SequenceInit,
    WorkerConnection,
)

_ROWS = 2
"""The usual nodes of a sequence in one level."""
_PATIENCE, _GRACE_S, _LONGEST_WAIT_S = 2, 0.05, 1
"""The deadline: this many times what the deepest draft should take, plus the grace."""
_RISE, _FALL = 0.2, 0.5
"""How fast the estimate of the overhead follows. An unused worker is measured only by probes, which are few."""
_NEAR_S = 0.001
RIDING_TOKENS = 48
"""A worker that is further behind must read before it drafts."""


@dataclass(eq=False)
class PendingRequest:
    kind: RequestKind
    known: dict[Sequence, int]
    """Each sequence's length when it was asked."""
    sent_at: float
    deadline: float
    trees: dict[Sequence, list[DraftNode]] | None = None
    seconds: float = 0
    levels: int = 0


class WorkerHandle:
    def __init__(self, link: WorkerConnection) -> None:
        greeting = link.greeting
        self.max_len, self.costs = greeting.max_len, CostCurve(greeting.sizes, list(greeting.seconds))
        self.overhead_s = _NEAR_S
        """What a round trip takes beyond the draft's passes: the network, and the worker's other targets."""
        self.sent: dict[Sequence, int] = {}
        """How many of each sequence's tokens it has."""
        self.overdue: PendingRequest | None = None
        """While it owes this, it is sent nothing, so a frozen worker costs one deadline."""
        self.alive = True
        self._link, self._numbers = link, count(1)
        self._names: dict[Sequence, int] = {}
        self._owed: dict[int, PendingRequest] = {}
        self._done: list[PendingRequest] = []

    def seconds(self, sequences: int, levels: float) -> float:
        return self.overhead_s + levels * self.costs.seconds(PassSize(_ROWS * sequences, 0, 0))

    def presume_fast(self) -> None:
        self.overhead_s, self.costs.pace = _NEAR_S, 1

    def knows(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) - self.sent[sequence] <= RIDING_TOKENS

    def open(self, sequence: Sequence) -> None:
        self.sent[sequence], self._names[sequence] = 0, next(self._numbers)

    def ask(
        self, kind: RequestKind, wishes: Mapping[Sequence, tuple[int, float]], floor: float = 0, price: float = 0
    ) -> PendingRequest:
        """A wish is a depth and a rate."""
        number, now = next(self._numbers), time.monotonic()
        questions = [self._question(sequence, *wish) for sequence, wish in wishes.items()]
        self._link.send(DraftRequest(number, kind, questions, floor=floor, price=price))
        longest_s = self.seconds(len(wishes), max(depth for depth, _ in wishes.values()))
        deadline = now + min(_PATIENCE * longest_s + _GRACE_S, _LONGEST_WAIT_S)
        order = self._owed[number] = PendingRequest(kind, {one: len(one.tokens) for one in wishes}, now, deadline)
        return order

    def forget(self, sequence: Sequence) -> None:
        del self.sent[sequence]
        self._link.send(DraftRequest(0, RequestKind.DRAFT, [], (self._names.pop(sequence),)))

    def wait(self, order: PendingRequest) -> bool:
        """Whether the answer came by its deadline."""
        while order.trees is None and self._take(order.deadline - time.monotonic()):
            pass
        if order.trees is None:
            self.overdue = order
        return order.trees is not None

    def answered(self) -> list[PendingRequest]:
        """Since the last call."""
        while self._take(0):
            pass
        done, self._done = self._done, []
        return done

    def _question(self, sequence: Sequence, depth: int, rate: float) -> SequenceDelta:
        opening = None
        if not self.sent[sequence]:
            own = sequence.sampling
            sampling = Sampling(own.temperature, own.top_p, own.top_k, sequence.seed, choice=own.choice)
            opening = SequenceInit(sampling, sequence.prompt_tokens, sequence.kv.salt)
        tokens, self.sent[sequence] = sequence.tokens[self.sent[sequence] :], len(sequence.tokens)
        return SequenceDelta(self._names[sequence], tokens, opening, depth, rate)

    def _take(self, wait_s: float) -> bool:
        try:
            item = self._link.answers.get(wait_s > 0, max(wait_s, 0)) if self.alive else None
        except Empty:
            return False
        if item is None:
            self.alive = False
        elif order := self._owed.pop(item[0].number, None):
            self._settle(order, *item)
        return self.alive

    def _settle(self, order: PendingRequest, answer: DraftResponse, came_at: float) -> None:
        order.trees, order.seconds = dict(zip(order.known, answer.trees, strict=False)), answer.seconds
        order.levels = max(map(_levels, answer.trees), default=0)
        self.costs.pace = answer.pace if 0 < answer.pace < math.inf else 1
        own_s = self.seconds(len(order.known), order.levels) - self.overhead_s
        error = (
            came_at - order.sent_at - (own_s if order.kind == RequestKind.DRAFT else answer.seconds) - self.overhead_s
        )
        self.overhead_s = max(0, self.overhead_s + (_RISE if error > 0 else _FALL) * min(error, _LONGEST_WAIT_S))
        self.overdue = None if order is self.overdue else self.overdue
        self._done.append(order)


def _levels(rows: list[DraftNode]) -> int:
    """Rows come level by level."""
    levels, index = int(bool(rows)), len(rows) - 1
    while index > 0:
        levels, index = levels + 1, rows[index].parent
    return levels

"""An engine's view of one draft worker."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from queue import Empty
from typing import NamedTuple

from specfleet_api.generation import Sampling
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.remote.protocol import (
    MAX_DRAFT_BACKLOG_TOKENS,
    DraftNode,
    DraftRequest,
    DraftResponse,
    RequestKind,
    SequenceDelta,
    SequenceInit,
    WorkerConnection,
)

_USUAL_NODES_PER_LEVEL = 2
_DEADLINE_FACTOR = 2
_DEADLINE_GRACE_S = 0.05
_MAX_WAIT_S = 1
"""deadline = min(2 * the expected time of the deepest draft + 0.05 s, 1 s)"""
_INITIAL_OVERHEAD_S = 0.001
_OVERHEAD_RISE_RATE = 0.2
_OVERHEAD_FALL_RATE = 0.5
"""The overhead's estimate falls faster than it rises, since only rare probes measure a worker that seems slow."""


class DraftSpec(NamedTuple):
    """How to draft for one sequence."""

    depth: int
    acceptance: float


@dataclass(eq=False)
class PendingRequest:
    """A request that has been sent. The last three fields are set when its response arrives."""

    kind: RequestKind
    lengths: dict[Sequence, int]
    """Each sequence's length when the request was sent."""
    sent_at: float
    deadline: float
    trees: dict[Sequence, list[DraftNode]] | None = None
    worker_s: float = 0
    levels: int = 0


class WorkerHandle:
    """Tracks what a worker has been sent, which responses are outstanding, and how long a round trip takes."""

    def __init__(self, connection: WorkerConnection) -> None:
        info = connection.info
        self.max_len = info.max_len
        self.costs = CostCurve(info.sizes, list(info.seconds))
        self.sent_tokens: dict[Sequence, int] = {}
        """How many tokens it has been sent, for each sequence that it keeps."""
        self.overdue: PendingRequest | None = None
        """A request that has missed its deadline. No other is sent meanwhile, so a frozen worker costs one deadline."""
        self.alive = True
        self._overhead_s = _INITIAL_OVERHEAD_S
        """What a round trip takes beyond the draft passes: the network, and the worker's other engines."""
        self._connection = connection
        self._ids = count(1)
        self._sequence_ids: dict[Sequence, int] = {}
        self._pending: dict[int, PendingRequest] = {}
        self._completed: list[PendingRequest] = []

    def round_trip_s(self, sequences: int, levels: float) -> float:
        """The expected time of a request to draft so many levels for so many sequences."""
        return self._overhead_s + levels * self.costs.seconds(PassSize(_USUAL_NODES_PER_LEVEL * sequences, 0, 0))

    def reset_estimates(self) -> None:
        self._overhead_s = _INITIAL_OVERHEAD_S
        self.costs.slowdown = 1

    def is_caught_up(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) - self.sent_tokens[sequence] <= MAX_DRAFT_BACKLOG_TOKENS

    def assign(self, sequence: Sequence) -> None:
        self.sent_tokens[sequence] = 0
        self._sequence_ids[sequence] = next(self._ids)

    def forget(self, sequence: Sequence) -> None:
        del self.sent_tokens[sequence]
        self._connection.send(DraftRequest(0, RequestKind.DRAFT, [], forget=(self._sequence_ids.pop(sequence),)))

    def send(
        self,
        kind: RequestKind,
        specs: Mapping[Sequence, DraftSpec],
        min_probability: float = 0,
        tokens_per_s: float = 0,
    ) -> PendingRequest:
        request_id = next(self._ids)
        now = time.monotonic()
        deltas = [self._delta(sequence, spec) for sequence, spec in specs.items()]
        request = DraftRequest(request_id, kind, deltas, min_probability=min_probability, tokens_per_s=tokens_per_s)
        self._connection.send(request)
        expected_s = self.round_trip_s(len(specs), max(spec.depth for spec in specs.values()))
        deadline = now + min(_DEADLINE_FACTOR * expected_s + _DEADLINE_GRACE_S, _MAX_WAIT_S)
        lengths = {sequence: len(sequence.tokens) for sequence in specs}
        self._pending[request_id] = PendingRequest(kind, lengths, now, deadline)
        return self._pending[request_id]

    def wait(self, request: PendingRequest) -> bool:
        """Waits for a response until its deadline, and says whether it came."""
        while request.trees is None:
            if not self._receive(timeout_s=request.deadline - time.monotonic()):
                self.overdue = request
                return False
        return True

    def poll(self) -> list[PendingRequest]:
        """The requests that have been answered since the last call. It does not wait."""
        while self._receive(timeout_s=0):
            pass
        completed = self._completed
        self._completed = []
        return completed

    def _delta(self, sequence: Sequence, spec: DraftSpec) -> SequenceDelta:
        sent = self.sent_tokens[sequence]
        self.sent_tokens[sequence] = len(sequence.tokens)
        init = None
        if not sent:
            params = sequence.sampling
            sampling = Sampling(params.temperature, params.top_p, params.top_k, sequence.seed, choice=params.choice)
            init = SequenceInit(sampling, sequence.prompt_tokens, sequence.kv.salt)
        return SequenceDelta(self._sequence_ids[sequence], sequence.tokens[sent:], init, spec.depth, spec.acceptance)

    def _receive(self, timeout_s: float) -> bool:
        """Takes one response. Returns False if none came in time, or if the connection has ended."""
        if not self.alive:
            return False
        try:
            item = self._connection.responses.get(block=timeout_s > 0, timeout=max(timeout_s, 0))
        except Empty:
            return False
        if item is None:
            self.alive = False
            return False
        response, arrived_at = item
        request = self._pending.pop(response.id, None)
        if request:
            self._complete(request, response, arrived_at)
        return True

    def _complete(self, request: PendingRequest, response: DraftResponse, arrived_at: float) -> None:
        request.trees = dict(zip(request.lengths, response.trees, strict=False))
        request.worker_s = response.seconds
        request.levels = max(map(_count_levels, response.trees), default=0)
        self.costs.slowdown = response.slowdown if 0 < response.slowdown < math.inf else 1
        if request.kind == RequestKind.DRAFT:
            expected_s = self.round_trip_s(len(request.lengths), request.levels)
        else:
            expected_s = self._overhead_s + response.seconds
        error_s = min(arrived_at - request.sent_at - expected_s, _MAX_WAIT_S)
        rate = _OVERHEAD_RISE_RATE if error_s > 0 else _OVERHEAD_FALL_RATE
        self._overhead_s = max(0, self._overhead_s + rate * error_s)
        if request is self.overdue:
            self.overdue = None
        self._completed.append(request)


def _count_levels(nodes: list[DraftNode]) -> int:
    """How many draft passes made a tree. Nodes come level by level, so the last one is among the deepest."""
    if not nodes:
        return 0
    levels = 1
    index = len(nodes) - 1
    while index > 0:
        levels += 1
        index = nodes[index].parent
    return levels

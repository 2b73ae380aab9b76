"""The draft workers that an engine is connected to, and which of them are fit for use."""

import time
from collections.abc import Callable, Collection

from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.remote.protocol import WorkerConnection
from specfleet_engine.speculation.remote.worker_handle import PendingRequest, WorkerHandle

_ABANDON_S = 2
"""A worker loses its sequences once a response is this far past its deadline."""
_STRAGGLER_FACTOR = 2
_STRAGGLER_MARGIN_S = 0.005
"""A step waits for every worker that it asks. So one that takes over 2 * the fastest + 5 ms gets no sequences."""
_USUAL_LEVELS = 4


class WorkerPool:
    """Follows workers as they connect and leave, and keeps sequences away from dead, overdue and slow ones."""

    def __init__(self, connections: Callable[[], Collection[WorkerConnection]]) -> None:
        self.workers: dict[WorkerConnection, WorkerHandle] = {}
        self.straggler_retry_s: float = 25
        """A slow worker is tried again after this long."""
        self._connections = connections
        self._stragglers: dict[WorkerHandle, float] = {}
        """Each with the time when it was found to be slow."""

    def poll(self) -> list[PendingRequest]:
        """Updates the workers and their states, and returns the requests that have been answered since last time."""
        self.workers = {
            connection: self.workers.get(connection) or WorkerHandle(connection) for connection in self._connections()
        }
        completed = [request for worker in self.workers.values() for request in worker.poll()]
        self._find_stragglers()
        return completed

    def retained(self) -> set[WorkerHandle]:
        """The workers that may keep the sequences that they have."""
        now = time.monotonic()
        return {
            worker
            for worker in self.workers.values()
            if worker.alive
            and worker not in self._stragglers
            and not (worker.overdue and now >= worker.overdue.deadline + _ABANDON_S)
        }

    def least_loaded(self, sequence: Sequence) -> WorkerHandle | None:
        """The best worker for a new sequence, among those whose context is long enough for it."""
        able = [worker for worker in self._usable() if len(sequence.tokens) < worker.max_len]
        return min(able, key=lambda worker: (1 + len(worker.sent_tokens)) * _usual_round_trip_s(worker), default=None)

    def slowest(self) -> WorkerHandle | None:
        """The usable worker that a step would wait longest for."""
        return max(self._usable(), key=_usual_round_trip_s, default=None)

    def _responsive(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers.values() if worker.alive and not worker.overdue]

    def _usable(self) -> list[WorkerHandle]:
        return [worker for worker in self._responsive() if worker not in self._stragglers]

    def _find_stragglers(self) -> None:
        now = time.monotonic()
        for worker, since in list(self._stragglers.items()):
            if now - since > self.straggler_retry_s:
                worker.reset_estimates()
                del self._stragglers[worker]
        times = {worker: _usual_round_trip_s(worker) for worker in self._responsive()}
        limit_s = _STRAGGLER_FACTOR * min(times.values(), default=0) + _STRAGGLER_MARGIN_S
        self._stragglers = {
            worker: self._stragglers.get(worker, now) for worker, seconds in times.items() if seconds > limit_s
        }


def _usual_round_trip_s(worker: WorkerHandle) -> float:
    return worker.round_trip_s(sequences=1, levels=_USUAL_LEVELS)

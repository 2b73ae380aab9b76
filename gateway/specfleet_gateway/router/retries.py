"""Tries a request on one replica after another, and holds it while none is left."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from specfleet_api.generation import Overloaded, Unavailable
from specfleet_gateway.router.fleet import Fleet, ReplicaT
from specfleet_gateway.router.split import Side
from specfleet_gateway.telemetry.request_log import RequestRecord

T = TypeVar("T")

MAX_REFUSALS = 3
"""How many full replicas a new request tries before it gets 429."""
MAX_FAILURES = 3
"""How many engines may fail under a request with no token in between. The request may be what brings them down."""
_FAILURE_BACKOFF_S = 0.05
"""The pause after a failure, which is time to hear of other replicas that went down with it."""


class ReplicaLost(Exception):
    """The request cannot go on at its replica."""

    def __init__(self, failed: bool) -> None:
        self.failed = failed
        """True if the call broke. False if the gateway migrated the request, or the engine never tried it."""


class RetriedRequest(ABC, Generic[ReplicaT]):
    """One request in the gateway. A subclass says which replicas may take it, and how it travels to them."""

    def __init__(
        self, fleet: Fleet[ReplicaT], model: str, caller: str, record: RequestRecord, percentile: float | None = None
    ) -> None:
        """Requests with the same `caller` count once while they are held. `percentile` decides the request's `Side`."""
        self._fleet: Fleet[ReplicaT] = fleet
        self._model = model
        self._caller = caller
        self._record = record
        self._replica: ReplicaT | None = None
        self._side = Side(percentile)
        self._admitted = False
        self._failure_count = 0

    @abstractmethod
    def detach(self) -> None:
        """Leaves the current replica, if any, which stops the work there."""

    @abstractmethod
    def migrate(self) -> None: ...

    @abstractmethod
    def migrate_if_capacity(self) -> None: ...

    @abstractmethod
    def _eligible_replicas(self) -> list[ReplicaT]:
        """Returns the replicas that may take the request now. Raises if some serve, and none of them ever could."""

    @abstractmethod
    def _choose(self, replicas: Sequence[ReplicaT]) -> ReplicaT: ...

    @abstractmethod
    async def _translate_errors(self, operation: Awaitable[T]) -> T:
        """Awaits an operation on the replica. A retry follows if this raises `ReplicaLost` or `Overloaded`."""

    async def _route(self, send: Callable[[ReplicaT], Awaitable[T]]) -> T:
        """Tries `send` on one replica after another until it succeeds. The request is held while none is left."""
        began = time.monotonic()
        tried: set[ReplicaT] = set()
        # Only the refusals' texts are kept: an error would form a cycle with this frame, which holds the prompt.
        refusals: list[str] = []
        while True:
            untried = [replica for replica in self._eligible_replicas() if replica not in tried]
            if refusals and not self._admitted and (not untried or len(refusals) >= MAX_REFUSALS):
                raise Overloaded(refusals[-1])
            if not untried:
                await self._fleet.hold(began, self._admitted, self._model, self._caller)
                tried.clear()
                continue
            replica = self._choose(untried)
            tried.add(replica)
            try:
                return await self._try_on(replica, send, began)
            except (ReplicaLost, Overloaded) as error:
                if isinstance(error, Overloaded) and not self._side.fall_back():
                    refusals.append(str(error))
                await self._prepare_retry(error)

    async def _try_on(self, replica: ReplicaT, send: Callable[[ReplicaT], Awaitable[T]], began: float) -> T:
        self._replica = replica
        self._side.note_attempt(replica)
        replica.inflight.add(self)
        result = await self._translate_errors(send(replica))
        self._record.add_phase("route", began, time.monotonic(), replica=replica.name)
        return result

    async def _prepare_retry(self, error: Exception) -> None:
        """Leaves the replica that raised `error`. Raises `Unavailable` if too many have failed in a row."""
        self.detach()
        if self._side.fall_back():
            return
        if isinstance(error, ReplicaLost) and error.failed:
            self._failure_count += 1
            if self._failure_count >= MAX_FAILURES:
                raise Unavailable(f"{MAX_FAILURES} replicas in a row have failed under this request")
            await asyncio.sleep(_FAILURE_BACKOFF_S)

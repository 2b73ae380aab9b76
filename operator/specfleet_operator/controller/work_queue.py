"""Runs a pass over each resource at every interval, and sooner when something changes."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Generic, Protocol, TypeVar

from specfleet_api.kube.credentials import CredentialsError
from specfleet_operator import metrics
from specfleet_operator.causes import Stall
from specfleet_operator.controller.failures import FailureReporter
from specfleet_operator.kube.client import ApiError
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.resource_cache import ResourceCache

log = logging.getLogger(__name__)

_DEBOUNCE_S = 0.2
"""The wait after a change. Changes come in bursts, and one pass can answer a whole burst."""
_STUCK_AFTER_S = 300
"""A pass this late fails `/livez`. It is longer than a pass in which every request times out."""
_MAX_AGE_S = 30
"""How long a pass trusts what it has read, unless a watch tells of a change."""
_REFRESHES_PER_S = 1
"""Full reads with no change to prompt them, over all resources, so that API load does not grow with the fleet."""
_MEASUREMENT_WRITES_PER_S = 10
"""Status writes that carry only new measurements, likewise over all resources."""
_STARTS_PER_S = 100
"""First passes, which spreads those of a large fleet over the interval."""

_Key = tuple[str, str]
"""A resource's namespace and name."""


class _Observer(Protocol):
    max_age_s: float

    def notice(self, child: Manifest) -> None: ...


class _Reconciler(Protocol):
    """Runs the passes over one resource."""

    cache: ResourceCache[Any]
    failures: FailureReporter

    @property
    def observer(self) -> _Observer: ...

    async def reconcile(self, resource: Any, /) -> None: ...


_R = TypeVar("_R", bound=_Reconciler)


@dataclass
class _ResourceTask(Generic[_R]):
    """The state of the task that runs one resource's passes."""

    reconciler: _R
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    heartbeat: float = field(default_factory=time.monotonic)
    """When its last pass began."""
    phase: float = field(default_factory=random.random)
    """Its place in the interval, from 0 to 1. It also spreads the reads and writes that not every pass makes."""


class WorkQueue(Generic[_R]):
    """Schedules the passes over one kind. Each resource has a task of its own, so a slow one holds up no other.

    Until `lead` is called, it only notes which resources exist.
    """

    def __init__(self, interval_s: float, make_reconciler: Callable[[], _R]) -> None:
        self.leading = False
        self._interval_s = interval_s
        self._make_reconciler = make_reconciler
        self._watched: dict[_Key, tuple[int, str | None]] = {}
        """The generation and the resourceVersion that the watch gave last."""
        self._entries: dict[_Key, _ResourceTask[_R]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def alive(self) -> bool:
        return self.oldest_pass_age_s < self._interval_s + _STUCK_AFTER_S

    @property
    def oldest_pass_age_s(self) -> float:
        now = time.monotonic()
        return max((now - entry.heartbeat for entry in self._entries.values()), default=0)

    @property
    def reconcilers(self) -> list[_R]:
        return [entry.reconciler for entry in self._entries.values()]

    def reconcilers_in(self, namespace: str) -> dict[str, _R]:
        """By the resource's name."""
        return {key[1]: entry.reconciler for key, entry in self._entries.items() if key[0] == namespace}

    @property
    def watched(self) -> set[_Key]:
        """The resources that the watch has told of."""
        return set(self._watched)

    def resource_changed(self, namespace: str, name: str, generation: int | None, version: str | None = None) -> None:
        """Takes a watch event of a resource. `generation` is None for a deletion.

        A change of status alone is our own, and wakes nothing.
        """
        key = (namespace, name)
        before, _ = self._watched.pop(key, (None, None))
        if generation is not None:
            self._watched[key] = (generation, version)
        if key not in self._entries:
            if self.leading and generation is not None:
                self._start(key)
        elif generation != before:
            self._entries[key].woken.set()

    def child_changed(self, namespace: str, name: str, child: Manifest) -> None:
        """Takes a watch event of an object that carries this resource's label."""
        entry = self._entries.get((namespace, name))
        if entry:
            entry.reconciler.observer.notice(child)
            entry.woken.set()

    def wake(self, namespace: str, name: str) -> None:
        """Has the resource read again and reconciled at once."""
        entry = self._entries.get((namespace, name))
        if entry:
            entry.reconciler.cache.invalidate()
            entry.woken.set()

    def lead(self) -> None:
        self.leading = True
        for key in self._watched.keys() - self._entries.keys():
            self._start(key)

    async def close(self) -> None:
        """Ends every pass and forgets what the passes knew, since another leader may change it."""
        self.leading = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._entries.clear()

    def _start(self, key: _Key) -> None:
        entry = _ResourceTask(self._make_reconciler())
        self._entries[key] = entry
        task = asyncio.create_task(self._run_passes(key, entry))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_passes(self, key: _Key, entry: _ResourceTask[_R]) -> None:
        await asyncio.sleep(entry.phase * min(self._interval_s, len(self._entries) / _STARTS_PER_S))
        while True:
            entry.heartbeat = time.monotonic()
            entry.woken.clear()
            watched = self._watched.get(key)
            # A change during the pass may be a new resource of the same name.
            if not await self._run_pass(key, entry) and self._watched.get(key) in (watched, None):
                self._watched.pop(key, None)
                del self._entries[key]
                return
            metrics.PASS_SECONDS.observe(time.monotonic() - entry.heartbeat)
            due = self._next_slot(entry)
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await entry.woken.wait()
                await asyncio.sleep(_DEBOUNCE_S)
            metrics.LATENESS.observe(max(0, time.monotonic() - due))

    def _next_slot(self, entry: _ResourceTask[_R]) -> float:
        """When the next pass is due.

        Each resource has a fixed place in the interval, so passes that one delay held up do not stay bunched.
        """
        earliest = entry.heartbeat + min(_DEBOUNCE_S, self._interval_s / 2)
        return earliest + (entry.phase * self._interval_s - earliest) % self._interval_s

    async def _run_pass(self, key: _Key, entry: _ResourceTask[_R]) -> bool:
        """Returns whether the resource may still exist. No error ends its task: the next pass is the retry."""
        reconciler = entry.reconciler
        cache = reconciler.cache
        # With n resources and r requests a second for all, each waits n / r, times 0.5 to 1.5 to keep them apart.
        jittered_count = len(self._entries) * (0.5 + entry.phase)
        cache.max_age_s = max(_MAX_AGE_S, jittered_count / _REFRESHES_PER_S)
        reconciler.observer.max_age_s = cache.max_age_s
        cache.write_gap_s = jittered_count / _MEASUREMENT_WRITES_PER_S - self._interval_s
        try:
            resource = await cache.read(*key, self._watched.get(key, (0, None))[1])
            if resource is None:
                return False
            if resource.metadata.deletion_timestamp is None:
                await reconciler.reconcile(resource)
        except Exception as error:
            if not isinstance(error, ApiError | CredentialsError | Stall):
                log.exception("%s/%s: the pass failed", *key)
            elif not (isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND):  # deleted during the pass
                log.warning("%s/%s: %s", *key, error)
            await reconciler.failures.failed(cache.current, error)
        else:
            reconciler.failures.passed()
            metrics.PASSES.labels("ok").inc()
            return True
        metrics.PASSES.labels("error").inc()
        cache.invalidate()
        return True


class WorkQueues:
    """The queues of all kinds, which lead and stand by together."""

    def __init__(self, *queues: WorkQueue[Any]) -> None:
        self._queues = queues

    @property
    def alive(self) -> bool:
        return all(queue.alive for queue in self._queues)

    def lead(self) -> None:
        for queue in self._queues:
            queue.lead()

    async def close(self) -> None:
        await asyncio.gather(*(queue.close() for queue in self._queues))

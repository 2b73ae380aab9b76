"""Runs a pass over each resource at every interval, and sooner when something changes."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from specfleet_operator import metrics
from specfleet_operator.controller.reconcile import Reconciler
from specfleet_operator.kube.client import ApiError, Kube
from specfleet_operator.status.write import Reporter

log = logging.getLogger(__name__)

_GATHER_S = 0.2
"""Changes come in bursts, and one pass can answer a whole burst."""
_STUCK_AFTER_S = 300
"""Longer than a pass in which every request times out."""
_MAX_AGE_S = 30
"""How long a pass trusts what it has read, unless a watch tells of a change."""
_REFRESHES_PER_S = 1
_MEASUREMENT_WRITES_PER_S = 10
"""These two are for all resources together, so that the load on the API server does not grow with the fleet."""
_STARTS_PER_S = 100
"""Spreads a large fleet's passes over the interval."""

_Key = tuple[str, str]


@dataclass
class _Worker:
    reconciler: Reconciler
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    heartbeat: float = field(default_factory=time.monotonic)
    phase: float = field(default_factory=random.random)
    """Its place in the interval. It also spreads the reads and writes that need not happen in every pass."""


class Loop:
    """Each resource has a task of its own, so a slow one holds up no other. A standby only notes what exists."""

    def __init__(
        self, kube: Kube, interval_s: float, make_reconciler: Callable[[], Reconciler], leading: bool = True
    ) -> None:
        self.leading = leading
        self._interval_s = interval_s
        self._make_reconciler = make_reconciler
        self._watched: dict[_Key, tuple[int, str | None]] = {}
        """The generation and the resourceVersion that the watch gave last."""
        self._workers: dict[_Key, _Worker] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def alive(self) -> bool:
        return self.oldest_pass_age_s < self._interval_s + _STUCK_AFTER_S

    @property
    def oldest_pass_age_s(self) -> float:
        now = time.monotonic()
        return max((now - worker.heartbeat for worker in self._workers.values()), default=0)

    @property
    def held(self) -> list[Reporter]:
        return [worker.reconciler.reporter for worker in self._workers.values()]

    def resource_changed(self, namespace: str, name: str, generation: int | None, version: str | None = None) -> None:
        """`generation` is None for a deletion. A change of status alone is our own, and wakes nothing."""
        key = (namespace, name)
        before, _ = self._watched.pop(key, (None, None))
        if generation is not None:
            self._watched[key] = (generation, version)
        if key not in self._workers:
            if self.leading and generation is not None:
                self._start(key)
        elif generation != before:
            self._workers[key].woken.set()

    def child_changed(self, namespace: str, name: str) -> None:
        if worker := self._workers.get((namespace, name)):
            worker.reconciler.observer.invalidate()
            worker.woken.set()

    def wake(self, namespace: str, name: str) -> None:
        """Has the resource read again and passed over now."""
        if worker := self._workers.get((namespace, name)):
            worker.reconciler.reporter.record.invalidate()
            worker.woken.set()

    def lead(self) -> None:
        self.leading = True
        for key in self._watched.keys() - self._workers.keys():
            self._start(key)

    async def close(self) -> None:
        """Ends every pass and forgets what the passes knew, since another leader may change it."""
        self.leading = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._workers.clear()

    def _start(self, key: _Key) -> None:
        worker = self._workers[key] = _Worker(self._make_reconciler())
        task = asyncio.create_task(self._work(key, worker))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _work(self, key: _Key, worker: _Worker) -> None:
        await asyncio.sleep(worker.phase * min(self._interval_s, len(self._workers) / _STARTS_PER_S))
        while True:
            worker.heartbeat = time.monotonic()
            worker.woken.clear()
            watched = self._watched.get(key)
            # A change during the pass may be a new resource of the same name.
            if not await self._pass(key, worker) and self._watched.get(key) in (watched, None):
                self._watched.pop(key, None)
                del self._workers[key]
                return
            metrics.PASS_SECONDS.observe(time.monotonic() - worker.heartbeat)
            due = self._next_slot(worker)
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await worker.woken.wait()
                await asyncio.sleep(_GATHER_S)
            metrics.LATENESS.observe(max(0, time.monotonic() - due))

    def _next_slot(self, worker: _Worker) -> float:
        """Each resource has a fixed place in the interval, so passes that one stall held up do not stay bunched."""
        earliest = worker.heartbeat + min(_GATHER_S, self._interval_s / 2)
        return earliest + (worker.phase * self._interval_s - earliest) % self._interval_s

    async def _pass(self, key: _Key, worker: _Worker) -> bool:
        """Whether the resource may still exist. No error ends its loop: the next pass is the retry."""
        reconciler, record = worker.reconciler, worker.reconciler.reporter.record
        share = len(self._workers) * (0.5 + worker.phase)
        record.max_age_s = reconciler.observer.max_age_s = max(_MAX_AGE_S, share / _REFRESHES_PER_S)
        record.write_gap_s = share / _MEASUREMENT_WRITES_PER_S - self._interval_s
        try:
            deployment = await record.read(*key, self._watched.get(key, (0, None))[1])
            if deployment is None:
                return False
            if deployment.metadata.deletion_timestamp is None:
                await reconciler.reconcile(deployment)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # deleted during the pass
                log.warning("%s/%s: %s", *key, error)
        except Exception:
            log.exception("%s/%s: the pass failed", *key)
        else:
            metrics.PASSES.labels("ok").inc()
            return True
        metrics.PASSES.labels("error").inc()
        record.invalidate()
        return True

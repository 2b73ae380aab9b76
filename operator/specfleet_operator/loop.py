"""Runs a pass over each resource at every interval, and sooner when something changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from specfleet_api.resource import KIND, SpeculativeDeployment
from specfleet_operator.kube import ApiError, Kube
from specfleet_operator.reconcile import Reconciler

log = logging.getLogger(__name__)

_GATHER_S = 0.2
"""Changes come in bursts, and one pass can answer a whole burst."""
_STUCK_AFTER_S = 300
"""Longer than a pass in which every request times out."""


@dataclass
class _Worker:
    reconciler: Reconciler
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    heartbeat: float = field(default_factory=time.monotonic)
    generation: int = 0


class Loop:
    """Each resource has a task of its own, so a slow one holds up no other."""

    def __init__(self, kube: Kube, interval_s: float, make_reconciler: Callable[[], Reconciler]) -> None:
        self._kube = kube
        self._interval_s = interval_s
        self._make_reconciler = make_reconciler
        self._workers: dict[tuple[str, str], _Worker] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def alive(self) -> bool:
        oldest = time.monotonic() - self._interval_s - _STUCK_AFTER_S
        return all(worker.heartbeat > oldest for worker in self._workers.values())

    def resource_changed(self, namespace: str, name: str, generation: int | None) -> None:
        """`generation` is None for a deletion. A change of status alone is our own, and wakes nothing."""
        worker = self._workers.get((namespace, name))
        if worker is None:
            worker = self._workers[namespace, name] = _Worker(self._make_reconciler())
            task = asyncio.create_task(self._work(namespace, name, worker))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif generation != worker.generation:
            worker.woken.set()
        worker.generation = generation or 0

    def child_changed(self, namespace: str, name: str) -> None:
        if worker := self._workers.get((namespace, name)):
            worker.reconciler.observer.invalidate()
            worker.woken.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _work(self, namespace: str, name: str, worker: _Worker) -> None:
        while True:
            worker.heartbeat = time.monotonic()
            worker.woken.clear()
            # A wake-up during the pass may be a new resource of the same name.
            if not await self._pass(namespace, name, worker.reconciler) and not worker.woken.is_set():
                del self._workers[namespace, name]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.woken.wait(), worker.heartbeat + self._interval_s - time.monotonic())
                await asyncio.sleep(_GATHER_S)

    async def _pass(self, namespace: str, name: str, reconciler: Reconciler) -> bool:
        """Whether the resource may still exist. No error ends its loop: the next pass is the retry."""
        try:
            # Read afresh, since a watch's copy may lack the state that the last pass wrote.
            manifest = await self._kube.get(KIND, namespace, name)
            if manifest is None:
                return False
            deployment = SpeculativeDeployment.model_validate(manifest)
            if deployment.metadata.deletion_timestamp is None:
                await reconciler.reconcile(deployment)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # deleted during the pass
                log.warning("%s/%s: %s", namespace, name, error)
        except Exception:
            log.exception("%s/%s: the pass failed", namespace, name)
        return True

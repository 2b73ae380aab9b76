"""The one thread that loads the engine and changes it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from specfleet_api.generation import Chunk
from specfleet_api.policy import Policy

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine
    from specfleet_engine.scheduling.sequence import Sequence

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepReport:
    admitted: list[str]
    """New requests that got a place, in the batch or in the queue."""
    refused: list[str]
    """New requests that got neither."""
    chunks: list[Chunk]
    failed: list[str] = field(default_factory=list)
    """Requests that raised."""


class StepThread:
    """Steps while there is work and sleeps otherwise. Other threads post orders, which run between two steps.

    The callbacks run on the step thread. `on_exit` comes last, with the error if there was one.
    """

    def __init__(
        self,
        load: Callable[[], Engine],
        max_queue: int,
        on_loaded: Callable[[Engine], object],
        on_step: Callable[[StepReport], object],
        on_exit: Callable[[BaseException | None], object],
    ) -> None:
        self._load = load
        self._max_queue = max_queue
        self._on_loaded, self._on_step, self._on_exit = on_loaded, on_step, on_exit
        self._orders: SimpleQueue[Callable[[Engine], None] | None] = SimpleQueue()
        self._arrivals: dict[str, Sequence] = {}
        self._failed: list[str] = []
        self.step_began: float | None = None
        """Of the step or the order that is running."""
        self.thread = threading.Thread(target=self._run, name="step", daemon=True)

    def add(self, sequence: Sequence) -> None:
        def order(engine: Engine) -> None:
            engine.add(sequence)
            self._arrivals[sequence.id] = sequence

        self._orders.put(order)

    def abort(self, request_id: str) -> None:
        def order(engine: Engine) -> None:
            engine.abort(request_id)
            self._arrivals.pop(request_id, None)

        self._orders.put(order)

    def set_policy(self, policy: Policy) -> Future[Policy]:
        def change(engine: Engine) -> Policy:
            engine.set_policy(policy)
            return engine.policy

        return self.call(change)

    def call(self, work: Callable[[Engine], T]) -> Future[T]:
        """An error goes to the caller, and the engine serves on."""
        result: Future[T] = Future()

        def order(engine: Engine) -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work(engine))
                except Exception as error:
                    result.set_exception(error)

        self._orders.put(order)
        return result

    def stop(self) -> None:
        self._orders.put(None)

    def _run(self) -> None:
        try:
            engine = self._load()
            engine.on_failure = self._on_failure
            self._on_loaded(engine)
            while self._obey(engine):
                self._step(engine)
        except BaseException as error:
            self._on_exit(error)
        else:
            self._on_exit(None)

    def _obey(self, engine: Engine) -> bool:
        """Runs orders until none is left and there is work to step. False means stop."""
        while not (engine.busy and self._orders.empty()):
            order = self._orders.get()
            if order is None:
                return False
            self.step_began = time.monotonic()
            order(engine)
            self.step_began = None
            del order  # it may hold a whole model
        return True

    def _on_failure(self, request_id: str, error: Exception) -> None:
        log.error("request %r has failed", request_id, exc_info=error)
        self._arrivals.pop(request_id, None)
        self._failed.append(request_id)

    def _step(self, engine: Engine) -> None:
        self.step_began = time.monotonic()
        chunks, self.step_began = engine.step(), None
        # Only the scheduler knows whether a request must wait, since KV can run out before the batch is full.
        # So a new request gets one try, and the latest of those left over the limit are turned away.
        refused = []
        for sequence in reversed(list(self._arrivals.values())):
            if sequence.started_at is None and engine.stats.waiting > self._max_queue:
                engine.abort(sequence.id)
                refused.append(self._arrivals.pop(sequence.id).id)
        if chunks or refused or self._arrivals or self._failed:
            failed, self._failed = self._failed, []
            self._on_step(StepReport(list(self._arrivals), refused, chunks, failed))
            self._arrivals.clear()

"""The one thread that loads the engine, steps it and changes it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from specfleet_api.generation import Chunk, InvalidRequest, RequestFailed
from specfleet_api.policy import Policy

if TYPE_CHECKING:  # these import torch, and a server opens its ports first
    from specfleet_engine.core.engine import Engine
    from specfleet_engine.scheduling.sequence import Sequence

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepReport:
    """What one step did, for the event loop. Requests are named by their ids."""

    admitted: list[str]
    """New requests that got a place, in the batch or in the queue."""
    refused: list[str]
    """New requests that got neither."""
    chunks: list[Chunk]
    failed: dict[str, Exception] = field(default_factory=dict)
    """Requests that raised, each with an error that is fit for its client."""


class StepThread:
    """Steps while there is work, and sleeps otherwise. Other threads post commands, which run between two steps.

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
        self._on_loaded = on_loaded
        self._on_step = on_step
        self._on_exit = on_exit
        self._commands: SimpleQueue[Callable[[Engine], None] | None] = SimpleQueue()
        self._arrivals: dict[str, Sequence] = {}
        """The requests that have been added since the last step."""
        self._failed: dict[str, Exception] = {}
        self.step_began: float | None = None
        """When the running step or command began, on the monotonic clock. The liveness probe reads it."""
        self.thread = threading.Thread(target=self._run, name="step", daemon=True)

    def add(self, sequence: Sequence) -> None:
        def command(engine: Engine) -> None:
            engine.add(sequence)
            self._arrivals[sequence.id] = sequence

        self._commands.put(command)

    def abort(self, request_id: str) -> None:
        def command(engine: Engine) -> None:
            engine.abort(request_id)
            self._arrivals.pop(request_id, None)

        self._commands.put(command)

    def set_policy(self, policy: Policy) -> Future[Policy]:
        def change(engine: Engine) -> Policy:
            engine.set_policy(policy)
            return engine.policy

        return self.call(change)

    def call(self, work: Callable[[Engine], T]) -> Future[T]:
        """Runs a function between two steps. If it raises, the caller gets the error and the engine serves on."""
        result: Future[T] = Future()

        def command(engine: Engine) -> None:
            engine.overlap.run()  # the work may take long
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work(engine))
                except Exception as error:
                    result.set_exception(error)

        self._commands.put(command)
        return result

    def stop(self) -> None:
        self._commands.put(None)

    def _run(self) -> None:
        try:
            engine = self._load()
            from specfleet_engine.core.fault_isolation import FaultIsolator  # it imports torch

            isolator = FaultIsolator(engine, self._on_failure)
            self._on_loaded(engine)
            while self._run_commands(engine):
                self.step_began = time.monotonic()
                chunks = isolator.step()
                self.step_began = None
                self._report(engine, chunks, self._refuse_overflow(engine))
        except BaseException as error:
            self._on_exit(error)
        else:
            self._on_exit(None)

    def _run_commands(self, engine: Engine) -> bool:
        """Runs commands until none is left and the engine has work. Returns False if the thread should stop."""
        while not (engine.busy and self._commands.empty()):
            if not engine.busy:
                engine.overlap.run()
            command = self._commands.get()
            if command is None:
                engine.overlap.run()
                return False
            self.step_began = time.monotonic()
            command(engine)
            self.step_began = None
            del command  # it may hold a whole model
        return True

    def _on_failure(self, request_id: str, error: Exception) -> None:
        self._arrivals.pop(request_id, None)
        if isinstance(error, InvalidRequest):
            self._failed[request_id] = InvalidRequest(error.param, str(error))  # a copy holds no frames
            return
        log.error("request %r has failed", request_id, exc_info=error)
        cause = str(error) if isinstance(error, FloatingPointError) else "its log has the cause"
        self._failed[request_id] = RequestFailed(f"the engine failed on this request; {cause}")

    def _refuse_overflow(self, engine: Engine) -> list[str]:
        """Drops the newest arrivals while the queue is over its limit, and returns their ids.

        Only the scheduler knows whether a request must wait, since KV can run out before the batch is full. So each
        new request is given one step in which to be admitted.
        """
        refused = []
        for sequence in reversed(list(self._arrivals.values())):
            if sequence not in engine.adapter_slots.waiting and engine.scheduler.overflows(sequence, self._max_queue):
                engine.abort(sequence.id)
                del self._arrivals[sequence.id]
                refused.append(sequence.id)
        return refused

    def _report(self, engine: Engine, chunks: list[Chunk], refused: list[str]) -> None:
        """Tells the event loop what a step did.

        The loop needs the GIL to stream. So the chunks that the engine has put off follow in a report of their own,
        while this thread waits for the GPU.
        """
        if chunks or refused or self._arrivals or self._failed:
            report = StepReport(list(self._arrivals), refused, chunks, self._failed)
            self._arrivals.clear()
            self._failed = {}
            self._on_step(report)
        engine.overlap.defer(partial(self._report_deferred, engine))

    def _report_deferred(self, engine: Engine) -> None:
        chunks = engine.output_processor.take()
        if chunks:
            self._on_step(StepReport(admitted=[], refused=[], chunks=chunks))

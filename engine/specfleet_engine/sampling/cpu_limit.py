"""Gives up on native work that takes too long and cannot be interrupted."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_POLL_S = 0.005
_LOWEST_PRIORITY = 19


class Outcome(NamedTuple):
    result: bytes | None
    """None if the job has gone over its limit."""
    cpu_s: float


class CpuLimiter:
    """Runs each job on a thread of its own, and waits only until the job has had its CPU time. Any thread may use it.

    A job that is given up runs on to its end, at the lowest priority. It must not hold the GIL.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._given_up: list[_Worker] = []

    @property
    def jobs_given_up(self) -> int:
        """How many still run."""
        with self._lock:
            self._given_up = [worker for worker in self._given_up if worker.is_alive()]
            return len(self._given_up)

    def run(self, job: Callable[[], bytes], limit_s: float) -> Outcome:
        worker = _Worker(job)
        worker.start()
        while worker.is_alive():
            cpu_s = worker.cpu_s
            if cpu_s > limit_s:
                self._give_up(worker)
                return Outcome(None, cpu_s)
            worker.join(_POLL_S)
        if worker.error:
            raise worker.error
        return Outcome(worker.result if worker.cpu_s <= limit_s else None, worker.cpu_s)

    def _give_up(self, worker: "_Worker") -> None:
        with self._lock:
            self._given_up.append(worker)
        assert worker.native_id
        with suppress(ProcessLookupError):  # It has just ended.
            os.setpriority(os.PRIO_PROCESS, worker.native_id, _LOWEST_PRIORITY)


class _Worker(threading.Thread):
    def __init__(self, job: Callable[[], bytes]) -> None:
        super().__init__(name="cpu-limit", daemon=True)
        self.result: bytes | None = None
        self.error: BaseException | None = None
        self._job = job
        self._clock_id: int | None = None
        """That of the thread's CPU time, while the job runs."""
        self._started_s = 0.0
        self._spent_s = 0.0

    @property
    def cpu_s(self) -> float:
        """The job's CPU time so far, without the thread's start and end, where Python may collect garbage."""
        clock_id = self._clock_id
        if clock_id is not None:
            with suppress(OSError):  # The thread has just ended.
                return time.clock_gettime(clock_id) - self._started_s
        return self._spent_s

    def run(self) -> None:
        self._started_s = time.thread_time()
        self._clock_id = time.pthread_getcpuclockid(threading.get_ident())
        try:
            self.result = self._job()
        except BaseException as error:  # A panic in Rust is no `Exception`.
            self.error = error
        self._spent_s = time.thread_time() - self._started_s
        self._clock_id = None

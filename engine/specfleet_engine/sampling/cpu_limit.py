"""Gives up on native work that takes too long and cannot be interrupted."""

import os
import threading
import time
from collections.abc import Callable, Hashable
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

    A job that is given up runs on to its end, so it must not hold the GIL. All such jobs share one core at the lowest
    priority. A low priority alone would let them use up a container's CPU quota on the machine's idle cores.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._given_up: list[_Worker] = []

    @property
    def lingering_owners(self) -> set[Hashable]:
        """The owners of the jobs that were given up and still run."""
        with self._lock:
            self._given_up = [worker for worker in self._given_up if worker.is_alive()]
            return {worker.owner for worker in self._given_up}

    def run(self, job: Callable[[], bytes], limit_s: float, owner: Hashable) -> Outcome:
        worker = _Worker(job, owner)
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
            os.sched_setaffinity(worker.native_id, [max(os.sched_getaffinity(worker.native_id))])


class _Worker(threading.Thread):
    def __init__(self, job: Callable[[], bytes], owner: Hashable) -> None:
        super().__init__(name="cpu-limit", daemon=True)
        self.owner = owner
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

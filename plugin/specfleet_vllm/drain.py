"""Lets running requests finish before vLLM is told to stop.

vLLM's own `--shutdown-timeout` cannot do that: it stops the engine once that has no work, though a request may still
be on its way there, and until then it takes connections and reports good health.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator

RETIRE_S = 9
"""When a worker must stop, its leader fails /health this long before it refuses requests."""


class Drain:
    """Counts open requests, and calls `stop` once it has been started and none is left.

    `limit_s` bounds the wait. Without it, whoever sent SIGTERM decides how long is too long.
    """

    def __init__(self, stop: Callable[[], None], limit_s: float | None = None, retire_s: float = RETIRE_S) -> None:
        self.healthy = True
        self.refusing = False
        self.stopped = False
        self._stop = stop
        self._limit_s = limit_s
        self._retire_s = retire_s
        self._open_requests = 0
        self._signalled = False

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Holds the server up while a request is open."""
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1
            self._stop_if_done()

    def on_signal(self) -> None:
        """Starts the drain. A second signal stops at once."""
        if self._signalled:
            self._stop_once()
            return
        self._signalled = True
        self._start()

    def retire(self) -> None:
        """Fails /health at once, and starts the drain when the balancers have had time to notice."""
        if self.healthy:
            self.healthy = False
            asyncio.get_running_loop().call_later(self._retire_s, self._start)

    def _start(self) -> None:
        if self.refusing:
            return
        print(f"specfleet: draining {self._open_requests} requests; a second signal stops at once", file=sys.stderr)
        self.healthy = False
        self.refusing = True
        if self._limit_s:
            asyncio.get_running_loop().call_later(self._limit_s, self._stop_once)
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self.refusing and not self._open_requests:
            self._stop_once()

    def _stop_once(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._stop()

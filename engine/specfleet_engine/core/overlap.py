"""Lets the host work while the device runs."""

from collections import deque
from collections.abc import Callable


class Overlap:
    """Work that no launch waits for, put off until the target's next pass has been launched.

    A back end that runs its passes on the host gains nothing from that, so there the work is done at once.
    """

    def __init__(self, asynchronous: bool) -> None:
        self._asynchronous = asynchronous
        self._queue: deque[Callable[[], object]] = deque()

    def defer(self, work: Callable[[], object]) -> None:
        if self._asynchronous:
            self._queue.append(work)
        else:
            work()

    def run(self) -> None:
        """Does the work that has been put off, in its order."""
        while self._queue:
            self._queue.popleft()()

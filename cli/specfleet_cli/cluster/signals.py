"""Decides when Ctrl-C, SIGTERM and a closed terminal take effect."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    heeded = [number for number in _STOP_SIGNALS if on_main and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block has ended."""
    held: list[int] = []
    try:
        with _handling(lambda number, _: held.append(number)):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM and a closed terminal unwind the stack, as Ctrl-C does."""
    quiet_until = 0.0

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal quiet_until
        if time.monotonic() > quiet_until:  # a second signal on the heels of the first would skip the clean-up
            quiet_until = time.monotonic() + 1
            raise KeyboardInterrupt

    with _handling(interrupt):
        yield

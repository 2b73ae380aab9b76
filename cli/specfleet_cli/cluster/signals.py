"""Decides when Ctrl-C, SIGTERM and a closed terminal take effect."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPEAT_IGNORED_S = 1
"""How long after one stop signal another is ignored, since it would interrupt the clean-up as that begins."""


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Sends the stop signals to `handler` for the length of the block.

    A signal that is ignored, as under nohup, stays ignored. Off the main thread, where Python can set no handler,
    nothing changes.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = [number for number in _STOP_SIGNALS if on_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds the stop signals back until the block has ended, and then raises the first that came."""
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
    ignored_until = 0.0

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal ignored_until
        if time.monotonic() > ignored_until:
            ignored_until = time.monotonic() + _REPEAT_IGNORED_S
            raise KeyboardInterrupt

    with _handling(interrupt):
        yield

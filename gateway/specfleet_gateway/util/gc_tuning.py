"""Keeps Python's cycle collector, which stalls every stream, out of a server's way, and returns freed memory."""

import asyncio
import gc
import time
import traceback
from collections.abc import Callable

from specfleet_api.util.heap import trim_heap

_YOUNG_OBJECTS = 10_000
"""The threshold of the youngest generation. With a lower one, the trees and chunks of a full batch survive
collections, which brings on full ones.
"""
_MIN_INTERVAL_S = 10
"""The shortest pause between two periodic collections."""
_MAX_CPU_SHARE = 0.001
"""The share of a core that periodic collections may take."""
TRIM_INTERVAL_S = 2.0
"""How soon an idle engine gives back the memory that its requests used."""


def tune_gc() -> None:
    """Hides all existing objects from the collector, and makes it run less often.

    Call it after the imports, and before loading anything that may have to go: no cycle that exists is ever freed.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


async def collect_periodically(min_interval_s: float = _MIN_INTERVAL_S) -> None:
    """Runs full collections and returns free memory to the system, until it is cancelled.

    The tuned collector seldom reaches old cycles, such as those of a replica that has gone, and malloc keeps what was
    freed. Many streams make a collection costly, so interval = max(min_interval_s, last_cpu_s / _MAX_CPU_SHARE).
    """
    last_cpu_s = 0.0
    while True:
        await asyncio.sleep(max(min_interval_s, last_cpu_s / _MAX_CPU_SHARE))
        began = time.thread_time()
        gc.collect()
        trim_heap()
        last_cpu_s = time.thread_time() - began


async def trim_while_idle(is_idle: Callable[[], bool], interval_s: float = TRIM_INTERVAL_S) -> None:
    """Returns free memory to the system every `interval_s` while `is_idle()`, until it is cancelled."""
    while True:
        await asyncio.sleep(interval_s)
        if is_idle():
            trim_heap()


def release_frames(error: BaseException) -> None:
    """Frees the locals that an error's traceback holds, for an error that is caught in a reference cycle.

    The collector counts objects and not bytes, so large prompts would pile up before it ran.
    """
    traceback.clear_frames(error.__traceback__)
    error.__context__ = None

"""Keeps Python's cycle collector, which stalls every stream, out of a server's way."""

import asyncio
import gc
import time
import traceback

from specfleet_api.util.heap import trim_heap

_YOUNG_OBJECTS = 10_000
"""Fewer, and a step's trees and chunks for a full batch outlive collections, which brings on full ones."""
_SWEEP_PAUSE_S, _SWEEP_SHARE = 10, 0.001


def tune_gc() -> None:
    """Call it after the imports, and before loading what may have to go: no cycle that exists now is ever freed."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


async def keep_sweeping() -> None:
    """Runs until cancelled. A calm collector seldom reaches old cycles, such as those of a replica that has gone, and
    malloc keeps what was freed. Many streams make a sweep dear, and so rare.
    """
    spent_s = 0.0
    while True:
        await asyncio.sleep(max(_SWEEP_PAUSE_S, spent_s / _SWEEP_SHARE))
        began = time.thread_time()
        gc.collect()
        trim_heap()
        spent_s = time.thread_time() - began


def release_frames(error: BaseException) -> None:
    """For an error that is caught in a cycle. The collector counts objects, so large ones would pile up behind it."""
    traceback.clear_frames(error.__traceback__)
    error.__context__ = None

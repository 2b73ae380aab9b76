"""A thread pool for tokenizer work, which refuses jobs once its queue is full."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from specfleet_api.generation import Overloaded

T = TypeVar("T")


class BoundedExecutor:
    """Runs jobs off the event loop, and raises `Overloaded` while `max_jobs` are running or queued."""

    def __init__(self, name: str, threads: int, max_jobs: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._max_jobs = max_jobs
        self._jobs = 0

    async def run(self, job: Callable[[], T]) -> T:
        if self._jobs >= self._max_jobs:
            raise Overloaded(f"{self._jobs} texts are already waiting for the tokenizer; try again shortly")
        self._jobs += 1
        try:
            return await asyncio.wrap_future(self._pool.submit(job))
        finally:
            self._jobs -= 1

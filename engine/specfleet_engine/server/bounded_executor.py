"""A thread pool for tokenizer work, in which tenants and callers take turns, and which refuses jobs once it is full."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from specfleet_api.generation import Overloaded
from specfleet_engine.server.places import Places

T = TypeVar("T")


class BoundedExecutor:
    """Runs jobs off the event loop, and raises `Overloaded` while `max_jobs` of a tenant are running or queued.

    A caller has one job in line at a time, and its next joins the back. So a job waits for at most one job of each
    other caller of its tenant. A tenant has `threads` jobs in the pool at a time, so `spare_threads` are for others.
    """

    def __init__(self, name: str, threads: int, max_jobs: int, spare_threads: int = 0) -> None:
        self._pool = ThreadPoolExecutor(threads + spare_threads, name)
        self._threads = threads
        self._places = Places(max_jobs)
        self._turns: dict[tuple[str, Hashable], asyncio.Lock] = {}
        self._tenants_threads: dict[str, asyncio.Semaphore] = {}

    async def run(self, job: Callable[[], T], caller: Hashable = None, tenant: str = "") -> T:
        """Without a `caller`, the job is its own."""
        caller = caller or object()
        if not self._places.has_room_for(caller, tenant):
            taken = self._places.taken(tenant)
            raise Overloaded(f"{taken} texts are already waiting for the tokenizer; try again shortly")
        self._places.take(caller, tenant)
        try:
            async with (
                self._turns.setdefault((tenant, caller), asyncio.Lock()),
                self._tenants_threads.setdefault(tenant, asyncio.Semaphore(self._threads)),
            ):
                return await asyncio.wrap_future(self._pool.submit(job))
        finally:
            self._places.release(caller, tenant)
            if not self._places.taken_by(caller, tenant):
                del self._turns[tenant, caller]
            if not self._places.taken(tenant):
                del self._tenants_threads[tenant]

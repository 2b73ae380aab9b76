"""Load generators, which send each prompt of a list once: in a closed loop, or as Poisson arrivals."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from specfleet_cli.bench.client import Client
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.request import RequestOptions, RequestResult, send

OnResult = Callable[[RequestResult], object]


@dataclass(frozen=True)
class LoadRun:
    """The results of sending one list of prompts."""

    results: list[RequestResult]
    """In the order of the prompts."""

    @property
    def succeeded(self) -> list[RequestResult]:
        return [result for result in self.results if result.error is None]

    @property
    def duration_s(self) -> float:
        """From sending the first request to the end of the last reply."""
        return max(result.ended_at for result in self.results) - min(result.sent_at for result in self.results)

    @property
    def tokens_per_s(self) -> float:
        return sum(result.output_tokens for result in self.results) / self.duration_s


async def closed_loop(
    client: Client,
    prompts: Sequence[Prompt],
    options: RequestOptions,
    concurrency: int,
    *,
    on_result: OnResult | None = None,
) -> LoadRun:
    """Keeps `concurrency` requests in flight until the prompts run out."""
    # A semaphore wakes its waiters in order, so the prompts go out in order too.
    slots = asyncio.Semaphore(concurrency)

    async def request(index: int) -> RequestResult:
        async with slots:
            return await send(client, prompts[index], options, index)

    return await _gather(map(request, range(len(prompts))), on_result)


async def poisson(
    client: Client,
    prompts: Sequence[Prompt],
    options: RequestOptions,
    rate_per_s: float,
    *,
    on_result: OnResult | None = None,
) -> LoadRun:
    """Sends requests at Poisson arrival times (an open loop), however far behind the server falls."""
    start = time.perf_counter()

    async def request(index: int, due_s: float) -> RequestResult:
        await asyncio.sleep(start + due_s - time.perf_counter())
        return await send(client, prompts[index], options, index)

    schedule = arrival_times(len(prompts), rate_per_s, options.seed)
    return await _gather(map(request, range(len(prompts)), schedule), on_result)


def arrival_times(count: int, rate_per_s: float, seed: int | None) -> list[float]:
    """Samples a Poisson process. The times are in seconds from the first request."""
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate_per_s) for _ in range(count - 1)), initial=0.0))


async def _gather(requests: Iterable[Awaitable[RequestResult]], on_result: OnResult | None) -> LoadRun:
    """Runs the requests concurrently. If one raises, the others are cancelled."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        for next_done in asyncio.as_completed(tasks):
            result = await next_done
            if on_result is not None:
                on_result(result)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return LoadRun([task.result() for task in tasks])

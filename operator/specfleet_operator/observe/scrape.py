"""Fetches the pods' `/metrics`, and follows their counters."""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from operator import attrgetter, sub

import aiohttp
from yarl import URL

from specfleet_api.settings import HTTP_PORT
from specfleet_operator.observe.snapshot import GatewayStats, Pod
from specfleet_operator.runtimes.pages import parse_gateway
from specfleet_operator.runtimes.reading import GatewayReading, Reading, SavingsCounts, SpeculationCounts, Traffic
from specfleet_operator.runtimes.registry import RUNTIMES

_PAGE_LIMIT_BYTES = 1 << 20


class Scraper:
    """Scrapes the pods of one resource, and turns their counters into growth since the last scrape."""

    def __init__(self, session: aiohttp.ClientSession, timeout_s: float, port: int = HTTP_PORT) -> None:
        self._session = session
        self._timeout_s = timeout_s
        self._port = port
        self._totals: dict[str, tuple[int, float, Reading]] = {}
        """By pod uid: its restart count at the last scrape, the time of that scrape, and the totals read."""
        self._savings_read_at: dict[str, float] = {}
        """By pod uid: the time of the last scrape that read its savings counters."""
        self._ended: dict[str, float | None] = {}
        """By gateway pod: the requests that it had ended."""

    async def scrape(self, pods: Sequence[Pod]) -> tuple[Pod, ...]:
        """The same pods, with their readings. All are read at once, so a slow one delays no other."""
        self._totals = {pod.uid: self._totals[pod.uid] for pod in pods if pod.uid in self._totals}
        self._savings_read_at = {uid: at for uid, at in self._savings_read_at.items() if uid in self._totals}
        return tuple(await asyncio.gather(*map(self._with_reading, pods)))

    async def gateway_stats(self, gateways: Sequence[Pod]) -> GatewayStats:
        """The gateways are idle if none has an open request, and none has ended one since the last scrape."""
        readings = await asyncio.gather(*map(self._read_gateway, gateways))
        ended_before = self._ended
        self._ended = {pod.uid: reading.ended for pod, reading in zip(gateways, readings, strict=True)}
        idle = bool(gateways) and ended_before == self._ended and all(reading.open == 0 for reading in readings)
        split = tuple(count for reading in readings for count in reading.split)
        return GatewayStats(int(sum(reading.held for reading in readings)), idle, split)

    async def _read_gateway(self, pod: Pod) -> GatewayReading:
        with suppress(TimeoutError, aiohttp.ClientError, ValueError):
            async with asyncio.timeout(self._timeout_s):
                return parse_gateway(await self.fetch(pod.ip or ""))
        return GatewayReading()

    async def _with_reading(self, pod: Pod) -> Pod:
        if pod.ip is None or pod.waiting:
            return pod
        if not pod.ready:
            return replace(pod, reading=await self._read_score(pod, pod.ip))
        read_at = self._savings_read_at.get(pod.uid)
        try:
            async with asyncio.timeout(self._timeout_s):
                reading = self._growth(pod, RUNTIMES[pod.runtime].parse(await self.fetch(pod.ip)))
        except TimeoutError:
            reading = Reading(problem=f"/metrics did not answer in {self._timeout_s:g} s")
        except (aiohttp.ClientError, ValueError) as error:
            reading = Reading(problem=f"cannot read /metrics: {str(error)[:200]}")
        read_ago_s = None if read_at is None else time.monotonic() - read_at
        return replace(pod, reading=reading, savings_read_ago_s=read_ago_s)

    async def _read_score(self, pod: Pod, ip: str) -> Reading:
        """All that counts of a pod that does not serve. One that is loading may well not answer."""
        with suppress(TimeoutError, aiohttp.ClientError, ValueError):
            async with asyncio.timeout(self._timeout_s):
                reading = RUNTIMES[pod.runtime].parse(await self.fetch(ip))
                return Reading(bits_per_byte=reading.bits_per_byte, withheld=reading.withheld)
        return Reading()

    async def fetch(self, ip: str) -> str:
        """A pod's page. Raises ValueError or `aiohttp.ClientError`, and has no timeout of its own."""
        url = URL.build(scheme="http", host=ip, port=self._port, path="/metrics")
        # A pod must not be able to point the operator elsewhere, or to fill its memory.
        async with self._session.get(url, allow_redirects=False) as response:
            if response.status != 200:
                raise ValueError(f"status {response.status}")
            page = b""
            async for chunk in response.content.iter_any():
                page += chunk
                if len(page) > _PAGE_LIMIT_BYTES:
                    raise ValueError("the page is over 1 MiB")
            return page.decode()

    def _growth(self, pod: Pod, reading: Reading) -> Reading:
        """Turns totals into growth. That is unknown on a pod's first scrape, and after its counters were reset."""
        unknown = replace(reading, work=None, levels=None, traffic=None, savings=None)
        now = time.monotonic()
        if reading.work is None:
            return unknown
        previous = self._totals.get(pod.uid)
        self._totals[pod.uid] = (pod.restarts, now, reading)
        if reading.savings:
            self._savings_read_at[pod.uid] = now
        if previous is None:
            return unknown
        restarts, then, before = previous
        assert before.work
        work = _minus(astuple(reading.work), astuple(before.work))
        if restarts != pod.restarts or work is None:
            return replace(unknown, problem="its counters were reset")
        levels = _minus(reading.levels or (), before.levels or ())
        traffic = _traffic_since(reading.traffic, before.traffic, now - then)
        savings = _savings_since(reading.savings, before.savings, now - then)
        return replace(reading, work=SpeculationCounts(*work), levels=levels, traffic=traffic, savings=savings)


def _minus(new: Collection[float], old: Collection[float]) -> tuple[float, ...] | None:
    """Each counter's growth. None if there are none, their number has changed, or one has fallen."""
    growth = tuple(map(sub, new, old))
    return growth if growth and len(new) == len(old) and min(growth) >= 0 else None


def _savings_since(new: SavingsCounts | None, old: SavingsCounts | None, seconds: float) -> SavingsCounts | None:
    growth = _minus(astuple(new), astuple(old)) if new and old else None
    return replace(SavingsCounts(*growth), seconds=seconds) if growth else None


def _traffic_since(new: Traffic | None, old: Traffic | None, seconds: float) -> Traffic | None:
    if not (new and old):
        return None
    counters = attrgetter("finished", "tokens", "preemptions", "captured_tokens")
    counts = _minus(counters(new), counters(old))
    if counts is None:
        return None
    finished, tokens, preemptions, captured_tokens = counts
    first_token, per_token = (
        dict(zip(after, _minus(after.values(), before.values()) or (), strict=False))
        for after, before in ((new.first_token, old.first_token), (new.per_token, old.per_token))
    )
    # Requests whose clients leave are counted nowhere, so they lower the arrivals.
    arrived = max(0, new.arrived - old.arrived)
    return Traffic(
        seconds=seconds,
        arrived=arrived,
        finished=finished,
        tokens=tokens,
        preemptions=preemptions,
        captured_tokens=captured_tokens,
        first_token=first_token,
        per_token=per_token,
        failed=None if new.failed is None or old.failed is None else max(0, new.failed - old.failed),
        prompt_tokens=max(0, new.prompt_tokens - old.prompt_tokens),
        cached_tokens=max(0, new.cached_tokens - old.cached_tokens),
        first_token_s=max(0, new.first_token_s - old.first_token_s),
        between_tokens_s=max(0, new.between_tokens_s - old.between_tokens_s),
    )

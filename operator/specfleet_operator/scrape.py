"""Reads the engines' `/metrics`."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from specfleet_api import metrics
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import HTTP_PORT
from specfleet_operator.observation import Load, Pod, Reading, Work

_LOAD = (metrics.KV_USAGE, metrics.RUNNING, metrics.WAITING)
_WORK = (metrics.TRIALS, metrics.HITS, metrics.DECODE_SECONDS, metrics.PLAIN_SECONDS)
_WANTED = (*_LOAD, *_WORK, metrics.LEVEL_COST, metrics.POLICY)
_PAGE_LIMIT_BYTES = 1 << 20
_VALUE_LIMIT = 1e18


def parse(text: str) -> Reading:
    """A page of metrics, with its counters as totals. Raises ValueError if the page cannot be read."""
    # Most of a page is histogram buckets, which cost far more to parse than to skip.
    lines = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
    samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
    usable = [sample for sample in samples if math.isfinite(sample.value) and 0 <= sample.value < _VALUE_LIMIT]
    values = {sample.name: sample.value for sample in usable}
    policy = next((_policy(sample.labels) for sample in usable if sample.name == metrics.POLICY), None)
    missing = [name for name in (*_LOAD, *_WORK) if name not in values] + ([] if policy else [metrics.POLICY])

    load = work = None
    if values.keys() >= set(_LOAD):
        load = Load(values[metrics.KV_USAGE], int(values[metrics.RUNNING]), int(values[metrics.WAITING]))
    if values.keys() >= set(_WORK):
        work = Work(*(values[name] for name in _WORK))
    problem = f"no usable value for {', '.join(missing)}" if missing else None
    return Reading(load, work, values.get(metrics.LEVEL_COST), policy, problem)


def _policy(labels: dict[str, str]) -> Policy | None:
    try:
        return Policy(Mode(labels["mode"]), int(labels["k"]), labels["probe"] == "true", labels["lookup"] == "true")
    except (KeyError, ValueError):
        return None


class Scraper:
    """Scrapes the pods of one resource, and turns their counters into growth since the last scrape."""

    def __init__(self, session: aiohttp.ClientSession, timeout_s: float, port: int = HTTP_PORT) -> None:
        self._session = session
        self._timeout_s = timeout_s
        self._port = port
        self._totals: dict[str, tuple[int, Work]] = {}

    async def scrape(self, pods: Sequence[Pod]) -> tuple[Pod, ...]:
        """The same pods, the ready ones with their readings. All are read at once, so a slow one delays no other."""
        self._totals = {pod.uid: self._totals[pod.uid] for pod in pods if pod.uid in self._totals}
        return tuple(await asyncio.gather(*map(self._with_reading, pods)))

    async def _with_reading(self, pod: Pod) -> Pod:
        if not pod.ready or pod.ip is None:
            return pod
        try:
            async with asyncio.timeout(self._timeout_s):
                reading = self._growth(pod, parse(await self._fetch(pod.ip)))
        except TimeoutError:
            reading = Reading(problem=f"/metrics did not answer in {self._timeout_s:g} s")
        except (aiohttp.ClientError, ValueError) as error:
            reading = Reading(problem=f"cannot read /metrics: {str(error)[:200]}")
        return replace(pod, reading=reading)

    async def _fetch(self, ip: str) -> str:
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
        if reading.work is None:
            return reading
        previous = self._totals.get(pod.uid)
        self._totals[pod.uid] = (pod.restarts, reading.work)
        if previous is None:
            return replace(reading, work=None)
        restarts, before = previous
        growth = [new - old for new, old in zip(astuple(reading.work), astuple(before), strict=True)]
        if restarts != pod.restarts or min(growth) < 0:
            return replace(reading, work=None, problem="its counters were reset")
        return replace(reading, work=Work(*growth))

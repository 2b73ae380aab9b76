"""A node and its engines, played by one process, for a fleet that is too large to run."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from specfleet_api.generation import FinishReason
from specfleet_api.kube.labels import DEPLOYMENT_LABEL
from specfleet_api.policy import K_LIMIT, Policy
from specfleet_api.resource import GPU
from specfleet_api.settings import HTTP_PORT, EngineSettings
from specfleet_cli.cluster.agent.api import Api, ApiError, timestamp
from specfleet_cli.cluster.agent.node import Addresses
from specfleet_engine.server.metrics import EngineCollector, RequestMetrics
from specfleet_engine.util.stats import Stats

MODEL = "org/model"
POLICY = Policy(time_per_output_token_s=0.02)
"""A stand-in has no control port, so its resource must ask for this policy."""
_NODE = "stand-in"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def _one_second() -> list[tuple[str, float | None]]:
    """An engine's own `/metrics` after a second of steady traffic, as (text, rate) for each line.

    A counter's value is split off as its rate. Any other line is whole, with the rate None.
    """
    reached = [int(100 * 0.8**depth) if depth < POLICY.k else 0 for depth in range(K_LIMIT)]
    stats = Stats(1000, 16, running=8, kv_usage=0.5, k=POLICY.k, level_cost=0.05, generation_tokens=340)
    stats.trials = sum(reached)
    stats.hits = int(0.8 * sum(reached))
    stats.decode_seconds = 0.9
    stats.plain_seconds = 2
    stats.trials_per_position = reached
    stats.accepted_per_position = [int(0.8 * count) for count in reached]
    engine: Any = SimpleNamespace(stats=stats, policy=POLICY)
    registry = CollectorRegistry()
    registry.register(EngineCollector(EngineSettings(model=MODEL), lambda: engine))
    requests = RequestMetrics(registry, MODEL)
    for histogram in (
        requests.queue,
        requests.first_token,
        requests.whole,
        requests.between_chunks,
        requests.per_token,
    ):
        histogram.observe(0.01)
    requests.finished[FinishReason.STOP].inc()
    lines = [line.rpartition(" ") for line in generate_latest(registry).decode().splitlines()]
    growing = ("_total", "_bucket", "_count", "_sum")
    return [
        (f"{series} ", float(value))
        if "{" in series and series.partition("{")[0].endswith(growing)
        else (f"{series} {value}", None)
        for series, _, value in lines
    ]


class StandIns:
    """Reports each pod on its node as ready, and serves a busy engine's `/metrics` at the pod's loopback address."""

    def __init__(self, api: Api, gpus: int) -> None:
        self.scraped_at: defaultdict[str, list[float]] = defaultdict(list)
        self._api = api
        self._gpus = gpus
        self._lines = _one_second()
        self._began = time.monotonic()
        self._addresses = Addresses()
        self._running: set[str] = set()
        app = web.Application()
        app.router.add_get("/metrics", self._page)
        self._runner = web.AppRunner(app, access_log=None)

    async def run(self) -> None:
        await self._runner.setup()
        plenty = {"cpu": "10000", "memory": "100Ti", "ephemeral-storage": "100Pi"}
        room = plenty | {"pods": str(self._gpus), GPU: str(self._gpus)}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        await self._api.call("POST", "/api/v1/nodes", {"metadata": {"name": _NODE}, "status": status})
        await self._api.call("POST", _LEASES, {"metadata": {"name": _NODE}})
        try:
            await asyncio.gather(self._renew_lease(), self._start_pods())
        finally:
            await self._runner.cleanup()

    async def _renew_lease(self) -> None:
        while True:
            with suppress(ApiError):
                await self._api.call("PATCH", f"{_LEASES}/{_NODE}", {"spec": {"renewTime": timestamp("microseconds")}})
            await asyncio.sleep(5)

    async def _start_pods(self) -> None:
        query = f"labelSelector={DEPLOYMENT_LABEL}&fieldSelector=spec.nodeName={_NODE},status.phase=Pending"
        while len(self._running) < self._gpus:
            for pod in (await self._api.call("GET", f"/api/v1/pods?{query}"))["items"]:
                address = self._addresses.take(self._running)
                self._running.add(address)
                await web.TCPSite(self._runner, address, HTTP_PORT).start()
                ready = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
                path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
                await self._api.call("PATCH", path, {"status": ready})
            await asyncio.sleep(1)

    async def _page(self, request: web.Request) -> web.Response:
        now = time.monotonic()
        self.scraped_at[request.host].append(now)
        age_s = int(now - self._began)
        response = web.Response(
            text="".join(f"{text}\n" if rate is None else f"{text}{rate * age_s}\n" for text, rate in self._lines)
        )
        response.force_close()  # as an engine does with a connection that is idle for a whole interval
        return response

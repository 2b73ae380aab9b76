"""Limits, counts and records a gateway's open requests. The operator scales to and from zero on these metrics."""

import asyncio
import collections
import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.generation import ModelInfo, Origin, Overloaded, Unavailable
from specfleet_api.settings import GatewaySettings
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.server.http_server import on_kept_connection
from specfleet_gateway.telemetry.request_log import RequestRecord, Telemetry

MAX_OPEN_BYTES = 128 << 20
"""The limit on the size of all open requests together. Each is kept for as long as it may need another replica."""
MIN_FURTHER_CHOICES = 1024
"""Each request's choices after its first have a limit of their own, so that they shut out no other request:

further_choices <= max(max_streams, MIN_FURTHER_CHOICES)
"""
_DRAIN_POLL_S = 0.05
"""How often a drain checks whether it is done."""


class Admission(Collector):
    """The open requests of one gateway."""

    def __init__(
        self, fleet: Fleet[Any], settings: GatewaySettings, registry: CollectorRegistry, telemetry: Telemetry
    ) -> None:
        self._fleet = fleet
        self._settings = settings
        self._telemetry = telemetry
        self._open_requests = 0
        self._open_by_caller: collections.Counter[str] = collections.Counter()
        self._open_bytes = 0
        self._draining = False
        for name, text, read in (
            (names.HELD, "Requests that wait for a replica.", lambda: self.held_requests),
            (names.OPEN, "Requests in progress, the held ones too.", lambda: self._open_requests),
            (names.REPLICAS, "Replicas that can take a request.", lambda: len(self._fleet.serving())),
        ):
            Gauge(name, text, registry=registry).set_function(read)
        self._ended = Counter(names.ENDED, "Requests that have ended.", ["outcome"], registry=registry)
        self._ended.labels("stop")  # Exports the counter from the start, at zero.
        self._resumed = Counter(names.RESUMED, "Times that a reply went on on another replica.", registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """The series of a canary go with its pod, so that no later revision is judged on them."""
        split = CounterMetricFamily(names.SPLIT, "Requests answered beside a canary.", labels=["replica", "outcome"])
        for replica in list(self._fleet.replicas.values()):
            for outcome, count in list(replica.split_outcomes.items()):
                split.add_metric([replica.name, outcome], count)
        yield split

    @property
    def held_requests(self) -> int:
        return self._fleet.held_requests

    def model(self) -> ModelInfo:
        """Returns what the fleet serves. Raises `Unavailable` while the gateway starts or drains."""
        if self._draining and not on_kept_connection.get():
            raise Unavailable("the gateway is shutting down; try another")
        model = self._fleet.model
        if not (self._fleet.synced.is_set() and model.name):
            raise Unavailable("the gateway has yet to reach its replicas; try again shortly")
        return model

    @contextlib.contextmanager
    def keeping(self, size_bytes: int) -> Iterator[None]:
        """Counts memory that a request holds against the limit, which `open` checks."""
        self._open_bytes += size_bytes
        try:
            yield
        finally:
            self._open_bytes -= size_bytes

    @contextlib.contextmanager
    def open(self, name: str, origin: Origin, caller: str) -> Iterator[RequestRecord]:
        """Admits a request or raises, counts it while it is open, and records its outcome under `name`."""
        self._open_requests += 1
        self._open_by_caller[caller] += 1
        try:
            with self._telemetry.record(name, origin) as record:
                record.attributes["resumes"] = 0
                self._check_limits(caller)
                yield record
        finally:
            self._open_requests -= 1
            self._open_by_caller[caller] -= 1
            if not self._open_by_caller[caller]:
                del self._open_by_caller[caller]
            self._ended.labels(record.outcome).inc()
            self._resumed.inc(record.attributes["resumes"])

    async def drain(self) -> None:
        """Refuses new requests, but for those on kept HTTP connections, and waits for the open ones to end."""
        self._draining = True
        while self._open_requests:
            await asyncio.sleep(_DRAIN_POLL_S)

    def _check_limits(self, caller: str) -> None:
        max_streams = self._settings.max_streams
        if self._open_by_caller[caller] == 1:
            self.model()  # Raises while the gateway starts or drains. A request that it has taken gets all its choices.
            if len(self._open_by_caller) > max_streams:
                raise Overloaded(f"the gateway has {max_streams} open requests; try again shortly")
        else:
            max_further = max(max_streams, MIN_FURTHER_CHOICES)
            if self._open_requests - len(self._open_by_caller) > max_further:
                raise Overloaded(f"the gateway has {max_further} further choices open; try again shortly")
        if self._open_bytes > MAX_OPEN_BYTES:
            raise Overloaded(f"the gateway holds {format_bytes(MAX_OPEN_BYTES)} of prompts; try again shortly")


def own_caller() -> str:
    """A name for a request that is its own caller."""
    return secrets.token_hex(16)

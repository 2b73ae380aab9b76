"""One deployment's fleet, as one config describes it. It outlives that config until its last request has ended."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from functools import partial
from typing import Any

from specfleet_api.endpoint_config import DeploymentConfig
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import GRPC_PORT, HTTP_PORT, GatewaySettings
from specfleet_gateway.endpoint.shares import Share
from specfleet_gateway.endpoint.visit import current_visit
from specfleet_gateway.router.fleet import Endpoint, Fleet, ReplicaT
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import HashingBalancer, PrefixAwareBalancer, RoundRobinBalancer
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.replica import Replica, ReplicaTimeouts

OnPods = Callable[[Mapping[str, Endpoint], str, Collection[str]], None]
WatchPods = Callable[[str, int, OnPods], Coroutine[Any, Any, None]]
"""Follows the engine pods of the named resource, whose addresses get the given port, until it is cancelled."""

_SETTLE_S = 3
"""How long a new fleet waits for one of its ready engines to answer, before it counts as down."""
_LASTING_QUEUE_S = 2
"""A replica is full once it has had a queue for this long, or at once if waiting >= max(_LONG_QUEUE, running)."""
_LONG_QUEUE = 8


class SharedFleet(Fleet[ReplicaT]):
    """A fleet whose places for held requests are shared among tenants, and whose requests may go elsewhere."""

    def __init__(self, *arguments: Any, held: Share) -> None:
        super().__init__(*arguments)
        self._held = held

    async def hold(self, since: float, admitted: bool, model: str, caller: str) -> None:
        visit = current_visit.get()
        await visit.before_hold(self)
        keeps_place = visit.was_held or visit.begun
        with self._held.using(visit.client.name, 1) if keeps_place else visit.take(self._held, 1):
            visit.was_held = True
            await super().hold(since, True, model, caller)


class Backend:
    """A fleet, the source of its engines' addresses, and how full it is."""

    def __init__(
        self,
        config: DeploymentConfig,
        settings: GatewaySettings,
        *,
        needs_tenants: bool,
        held: Share,
        watch_pods: WatchPods | None,
        timeouts: ReplicaTimeouts,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.config = config
        self.needs_tenants = needs_tenants
        self.speaks_http = config.runtime is RuntimeName.VLLM
        self.open_by_priority: Counter[int] = Counter()
        """The endpoint's requests that may still need this fleet."""
        self._clock = clock
        self._listed_at: float | None = None
        self._queue_since: dict[Replica, float] = {}
        by_prefix = HashingBalancer() if self.speaks_http else PrefixAwareBalancer()
        balancer = by_prefix if config.routing == "Prefix" else RoundRobinBalancer()
        self.fleet: Fleet[Any] = SharedFleet(config.model, settings, balancer, self._connector(timeouts), held=held)
        self.discovery: asyncio.Future[None] = asyncio.Future()
        """Done only if it has failed for good."""
        if config.engines:
            self._use_fixed_engines()
        else:
            assert watch_pods
            port = HTTP_PORT if self.speaks_http else GRPC_PORT
            self.discovery = asyncio.create_task(watch_pods(config.name, port, self._on_pods))

    @property
    def settled(self) -> bool:
        """Whether it knows its engines, and one serves or has had the time to."""
        if self._listed_at is None:
            return False
        return self.fleet.synced.is_set() or self._clock() - self._listed_at > _SETTLE_S

    def can_follow(self, config: DeploymentConfig, needs_tenants: bool) -> bool:
        """Whether it can take another config without new connections."""
        return _connection_settings(config, needs_tenants) == _connection_settings(self.config, self.needs_tenants)

    def follow(self, config: DeploymentConfig) -> None:
        self.config = config
        self.tick()

    @contextlib.contextmanager
    def serving(self, priority: int) -> Iterator[None]:
        self.open_by_priority[priority] += 1
        try:
            yield
        finally:
            self.open_by_priority[priority] -= 1
            if not self.open_by_priority[priority]:
                del self.open_by_priority[priority]

    def is_full(self, model: str, priority: int) -> bool:
        """Whether a new request would wait long at every replica that has its model.

        It passes requests of a lower priority, so the fleet is not full for it while the others would all be running.
        """
        replicas = self.fleet.serving(model=model) or self.fleet.serving()
        replicas = [each for each in replicas if each.is_stable] or replicas  # A canary has only its share.
        if not (replicas and all(map(self._is_full, replicas))):
            return False
        passed = sum(count for other, count in self.open_by_priority.items() if other > priority)
        running = sum(replica.report.running for replica in replicas)
        waiting = sum(replica.report.waiting for replica in replicas)
        return not passed or (running + waiting) * (1 - passed / self.open_by_priority.total()) > running

    def tick(self) -> None:
        """Called several times a second."""
        now = self._clock()
        queued = [replica for replica in self.fleet.serving() if replica.report.waiting]
        self._queue_since = {replica: self._queue_since.get(replica, now) for replica in queued}
        if self.config.engines:
            self._use_fixed_engines()

    def close(self) -> None:
        self.discovery.cancel()
        self.fleet.update({})

    def _is_full(self, replica: Replica) -> bool:
        report = replica.report
        now = self._clock()
        is_lasting = report.waiting > 0 and now - self._queue_since.get(replica, now) >= _LASTING_QUEUE_S
        return is_lasting or report.waiting >= max(_LONG_QUEUE, report.running)

    def _use_fixed_engines(self) -> None:
        """An engine that has left the config stays until it has finished its requests, as a deleted pod does."""
        busy = [name for name, replica in self.fleet.replicas.items() if replica.inflight]
        leaving = {address: Endpoint(address, terminating=True) for address in busy}
        listed = {address: Endpoint(address, ready=True) for address in self.config.engines}
        self._on_pods(leaving | listed, self.config.model, None)

    def _on_pods(self, endpoints: Mapping[str, Endpoint], model: str, adapters: Collection[str] | None) -> None:
        self.fleet.update(endpoints, model or self.config.model, adapters)
        if self._listed_at is None:
            self._listed_at = self._clock()

    def _connector(self, timeouts: ReplicaTimeouts) -> Callable[..., Replica]:
        authorization = f"Bearer {self.config.gateway_token}" if self.config.gateway_token else ""
        if self.speaks_http:
            return partial(
                HttpReplica, authorization=authorization, timeouts=timeouts, needs_tenants=self.needs_tenants
            )
        credentials = (("authorization", authorization),) if authorization else ()
        return partial(GrpcReplica, credentials=credentials, timeouts=timeouts, needs_tenants=self.needs_tenants)


def _connection_settings(config: DeploymentConfig, needs_tenants: bool) -> tuple[object, ...]:
    return config.runtime, config.gateway_token, config.routing, bool(config.engines), needs_tenants

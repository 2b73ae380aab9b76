"""One deployment behind an endpoint, through all changes of its config."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry

from specfleet_api.endpoint_config import DeploymentConfig
from specfleet_api.generation import ModelInfo, Origin
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.endpoint.backend import Backend, WatchPods
from specfleet_gateway.endpoint.shares import Share, Shares
from specfleet_gateway.endpoint.visit import current_visit
from specfleet_gateway.openai.model_cards import model_cards
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy.app import Proxy
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_gateway.router.router import Router
from specfleet_gateway.telemetry.request_log import RequestRecord, Telemetry
from specfleet_gateway.util.reply_buffers import ReplyBuffers

_WANTED_S = 30
"""A request that finds no replica and goes elsewhere counts as held for this long, so that the operator sees it."""


class Surroundings(NamedTuple):
    """What all of an endpoint's deployments share."""

    settings: GatewaySettings
    shares: Shares
    buffers: ReplyBuffers
    telemetry: Telemetry
    timeouts: ReplicaTimeouts
    watch_pods: WatchPods | None
    """None outside Kubernetes."""


class Member:
    """A change that needs new connections makes a new backend, which takes over once it has reached its engines."""

    def __init__(self, config: DeploymentConfig, needs_tenants: bool, surroundings: Surroundings) -> None:
        self.name = config.name
        self.registry = CollectorRegistry()
        """A gateway's metrics, for this deployment."""
        self.removed = False
        self._surroundings = surroundings
        self._created = int(time.time())
        max_held = surroundings.settings.max_held
        self._held = Share(max_held, f"{max_held} requests that wait for {self.name} to start")
        self.backend = self._make_backend(config, needs_tenants)
        self._next: Backend | None = None
        self._retired: list[Backend] = []
        self.admission = MemberAdmission(self.name, self.backend.fleet, self._held, surroundings, self.registry)
        self.front = self._make_front()

    @property
    def backends(self) -> list[Backend]:
        return [self.backend, *filter(None, [self._next]), *self._retired]

    def configure(self, config: DeploymentConfig, needs_tenants: bool) -> None:
        if self._next and not self._next.can_follow(config, needs_tenants):
            self._next.close()
            self._next = None
        latest = self._next or self.backend
        if latest.can_follow(config, needs_tenants):
            latest.follow(config)
        else:
            self._next = self._make_backend(config, needs_tenants)

    def tick(self) -> None:
        """Called several times a second."""
        if self._next and self._may_take_over(self._next):
            self._retired.append(self.backend)
            self.backend = self._next
            self._next = None
            self.admission.use(self.backend.fleet)
            self.front = self._make_front()
        for backend in [each for each in self._retired if not each.open_by_priority]:
            self._retired.remove(backend)
            backend.close()
        for backend in self.backends:
            backend.tick()

    def has_left(self, fleet: Fleet[Any]) -> bool:
        """Whether new requests no longer go to this fleet of its, so that those held there must be routed again."""
        return self.removed or self.backend.fleet is not fleet

    def names(self) -> dict[str, str]:
        """Returns each name that its engines answer to, with the model or the adapter that it stands for."""
        fleet = self.backend.fleet
        model = fleet.model
        listed = [name for replica in fleet.replicas.values() for name in getattr(replica, "models", ())]
        own = [*filter(None, [model.name]), *model.others, *model.adapters, *model.pending_adapters]
        return dict.fromkeys([self.name, *listed], model.name) | {name: name for name in own}

    def cards(self) -> dict[str, dict[str, Any]]:
        """Returns its entries for `/v1/models`. It wakes no replica."""
        if isinstance(self.front, Proxy):
            cards = self.front.model_cards()
        else:
            cards = model_cards(self.backend.fleet.model, [self.name], self._created)
        return {name: card | {"deployment": self.name} for name, card in cards.items() if name}

    def _may_take_over(self, backend: Backend) -> bool:
        """A new token reaches the engines with their rollout, so the old one serves until half of them have the new."""
        old = self.backend
        with_old_token = backend.config.model_copy(update={"gateway_token": old.config.gateway_token})
        has_same_engines = old.config.engines == backend.config.engines
        only_token = has_same_engines and old.can_follow(with_old_token, backend.needs_tenants)
        return backend.settled and not (only_token and len(backend.fleet.serving()) < len(old.fleet.serving()))

    def _make_backend(self, config: DeploymentConfig, needs_tenants: bool) -> Backend:
        return Backend(
            config,
            self._surroundings.settings,
            needs_tenants=needs_tenants,
            held=self._held,
            watch_pods=self._surroundings.watch_pods,
            timeouts=self._surroundings.timeouts,
        )

    def _make_front(self) -> Router | Proxy:
        if self.backend.speaks_http:
            return Proxy(self.backend.fleet, self.admission, [self.name], self._surroundings.buffers)
        return Router(self.backend.fleet, self.admission, [self.name])


class MemberAdmission(Admission):
    """Counts one deployment's requests, against limits that it shares with the others and divides among tenants."""

    def __init__(
        self, name: str, fleet: Fleet[Any], held: Share, surroundings: Surroundings, registry: CollectorRegistry
    ) -> None:
        super().__init__(fleet, surroundings.settings, registry, surroundings.telemetry)
        self._name = name
        self._held = held
        self._shares = surroundings.shares
        self._wanted_until = -math.inf

    @property
    def held_requests(self) -> int:
        is_wanted = time.monotonic() < self._wanted_until and not self._fleet.serving()
        return max(self._held.total, int(is_wanted))

    def use(self, fleet: Fleet[Any]) -> None:
        self._fleet = fleet

    def note_wanted(self) -> None:
        if not self._fleet.serving():
            self._wanted_until = time.monotonic() + _WANTED_S

    def model(self) -> ModelInfo:
        """It never raises. A deployment's own name is known even if its model's is not, and its requests are held."""
        return self._fleet.model

    @contextlib.contextmanager
    def keeping(self, size_bytes: int) -> Iterator[None]:
        with self._shares.bytes.using(current_visit.get().client.name, size_bytes):
            yield

    @contextlib.contextmanager
    def open(self, name: str, origin: Origin, caller: str) -> Iterator[RequestRecord]:
        visit = current_visit.get()
        is_further_choice = caller in self._open_by_caller
        with super().open(name, origin, caller) as record:
            record.attributes["tenant"] = visit.client.name
            record.attributes["deployment"] = self._name
            self._shares.bytes.check(visit.client.name, 0, alone=visit.client.alone)
            with visit.take(self._shares.choices, 1) if is_further_choice else contextlib.nullcontext():
                yield record

    def _check_limits(self, caller: str) -> None:
        """The shares take the place of a gateway's limits."""

"""An endpoint's deployments, and the one that a request's `model` means."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from specfleet_api import metrics
from specfleet_api.endpoint_config import EndpointConfig
from specfleet_api.generation import InvalidRequest, Unavailable
from specfleet_gateway.endpoint.member import Member, Surroundings
from specfleet_gateway.generator import UnknownModel

_QUALIFIER = ":"
"""DEPLOYMENT:NAME is a name of that deployment alone. No resource's name has this character."""
_LISTED_NAMES = 10


class Route(NamedTuple):
    member: Member
    name: str
    """What its engines are asked for."""
    model: str
    """The model or the adapter that this stands for. It is empty until that is known."""


class Catalog(Collector):
    """It also exports each deployment's gateway metrics, with the label `deployment`."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.members: dict[str, Member] = {}
        self._surroundings = surroundings
        self._removed: list[Member] = []
        self._routes: dict[str, list[Route]] = {}

    @property
    def settled(self) -> bool:
        return all(member.backend.settled for member in self.members.values())

    def configure(self, config: EndpointConfig) -> None:
        needs_tenants = not config.allow_anonymous
        before = self.members
        self.members = {}
        for deployment in config.deployments:
            member = before.pop(deployment.name, None) or Member(deployment, needs_tenants, self._surroundings)
            member.configure(deployment, needs_tenants)
            self.members[deployment.name] = member
        for member in before.values():
            member.removed = True
            self._removed.append(member)
        self._routes = {}

    def tick(self) -> None:
        """Called several times a second. It raises if the search for a deployment's pods has failed for good."""
        for member in self.members.values():
            member.tick()
            for backend in member.backends:
                if backend.discovery.done():
                    backend.discovery.result()
        for member in list(self._removed):
            if not any(backend.open_by_priority for backend in member.backends):
                self._removed.remove(member)
                for backend in member.backends:
                    backend.close()
        self._index()

    def resolve(self, name: str) -> Route:
        """A deployment's own name comes first, so that no other can take it. Raises unless one deployment is meant."""
        if not name:
            return self._only_route()
        routes = self._routes.get(name, [])
        if not (routes and routes[0].model):  # A replica may have started since the last tick.
            self._index()
            routes = self._routes.get(name, [])
        if len(routes) == 1:
            return routes[0]
        if routes:
            choices = _listing([f"{route.member.name}{_QUALIFIER}{name}" for route in routes])
            raise InvalidRequest("model", f"several deployments serve model {name!r}; use one of {choices}")
        if not self.settled:
            raise Unavailable("the endpoint has yet to reach all of its deployments; try again shortly")
        raise UnknownModel("model", f"model {name!r:.200} is not served here; {self._advice()}")

    def cards(self) -> dict[str, dict[str, Any]]:
        """Returns the entries of `/v1/models`, each under a name that a request can use."""
        self._index()
        cards = {}
        for member in self.members.values():
            for name, card in member.cards().items():
                is_own = [route.member for route in self._routes.get(name, ())] == [member]
                usable = name if is_own else f"{member.name}{_QUALIFIER}{name}"
                cards[usable] = card | {"id": usable}
        return cards

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily(metrics.ENDPOINT_DEPLOYMENT, "A deployment.", labels=["deployment", "runtime"])
        families: dict[str, Metric] = {}
        for member in self.members.values():
            info.add_metric([member.name, member.backend.config.runtime.label], 1)
            for family in member.registry.collect():
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {"deployment": member.name}, sample.value)
        yield info
        yield from families.values()

    def _index(self) -> None:
        routes: dict[str, list[Route]] = {}
        reserved: dict[str, list[Route]] = {}
        for member in self.members.values():
            for name, model in member.names().items():
                route = Route(member, name, model)
                routes.setdefault(name, []).append(route)
                reserved[f"{member.name}{_QUALIFIER}{name}"] = [route]
                if name == member.name:
                    reserved[name] = [route]
        self._routes = routes | reserved

    def _only_route(self) -> Route:
        if len(self.members) != 1:
            raise InvalidRequest("model", f"the request names no model; {self._advice()}")
        return self.resolve(next(iter(self.members)))._replace(name="")

    def _advice(self) -> str:
        if not self.members:
            return "the endpoint has no deployment"
        return f"use {_listing(sorted(self.members))}, or another name that /v1/models lists"


def _listing(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_LISTED_NAMES]))

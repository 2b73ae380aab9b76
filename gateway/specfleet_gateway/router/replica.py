"""What a gateway knows of one engine, whichever protocol it speaks to it."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from specfleet_api.adapters import adapted_fingerprint
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.split import SplitOutcome

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicaTimeouts:
    """When the gateway migrates requests away from a replica."""

    silence_s: float = 10
    """An engine that is silent for this long is frozen, or its node has gone."""
    drain_grace_s: float = 5
    """How long requests stay on a draining engine. Short ones finish, and are spared a second prefill."""
    poll_s: float = 1
    """Over HTTP: how often an engine that serves is asked for its health and its load."""
    abandon_s: float = 60
    """Over HTTP: the silence after which even the replies that cannot move are given up."""


class InflightRequest(Protocol):
    """A request that is running on a replica."""

    def migrate(self) -> None:
        """Leaves this replica, to go on at another if it can."""

    def migrate_if_capacity(self) -> None:
        """Migrates only if another replica has room, and can finish the reply."""


class Replica(ABC):
    """One engine. A subclass follows its state from its creation until `close`, and reconnects as needed."""

    def __init__(
        self, name: str, address: str, on_serving: Callable[["Replica"], None], *, needs_tenants: bool = False
    ) -> None:
        """With `needs_tenants`, an engine counts as down unless it says that it believes this gateway's tenants."""
        self.name = name
        self.address = address
        self.report = pb.Report()
        """The latest report, or an empty one while the engine is out of reach."""
        self.adapters: dict[str, str] = {}
        """The digests of its LoRA adapters by their names, as of when it last served. Over HTTP they are empty."""
        self.prefixes: set[int] = set()
        """The hashes of the prefixes that the engine reports to be in its cache."""
        self.inflight: set[InflightRequest] = set()
        """This gateway's requests on the engine."""
        self.model = ""
        """The model that its pod is to serve, if that is known."""
        self.draft = ""
        """Over HTTP: the labels that name the draft model which it has loaded, if it has one."""
        self.terminating = False
        """Set when its pod is deleted, which is seconds before the engine drains."""
        self.canary_weight: float | None = None
        """On a canary: the percentage of conversations for all of the canaries. At 0, this one takes no request."""
        self.split_outcomes: Counter[SplitOutcome] = Counter()
        """On a canary: what became of the requests that were split while it served."""
        self.lacks_tenants = False
        """Whether it would serve, but for `needs_tenants`."""
        self._needs_tenants = needs_tenants
        self._other_requests = 0
        """Requests from other gateways and from direct clients, as of the latest report."""
        self._on_serving = on_serving
        self._logged_cause = ""

    @property
    def serving(self) -> bool:
        return self.report.serving and not self.terminating and self.canary_weight != 0

    @property
    def is_stable(self) -> bool:
        """Whether it is no canary."""
        return self.canary_weight is None

    @property
    def load(self) -> int:
        """The number of requests on the engine."""
        return len(self.inflight) + self._other_requests

    def answers_to(self, model: str) -> bool:
        """Whether it has, or is loading, a model or an adapter of this name."""
        return model == self.report.model or model in self.adapters or model in self.report.pending_adapters

    def fingerprint_of(self, model: str) -> str:
        """That of its replies to a request which names `model`, which may be one of its adapters."""
        return adapted_fingerprint(self.report.fingerprint, self.adapters.get(model, ""))

    @abstractmethod
    def close(self) -> None:
        """Called once the engine has left the fleet."""

    def _apply_report(self, report: pb.Report) -> None:
        if self._needs_tenants and report.serving and not report.knows_tenants:
            self._mark_down("it is too old to keep tenants apart, or has another control token; restart its pod")
            self.lacks_tenants = True
            return
        self.lacks_tenants = False
        was_serving = self.report.serving
        self.report = report
        if report.serving:
            self.adapters = dict(report.adapters)
        self.prefixes.update(report.gained)
        self.prefixes.difference_update(report.lost)
        self._other_requests = max(0, report.running + report.waiting - len(self.inflight))
        if report.serving and not was_serving:
            log.info("replica %s serves at %s", self.name, self.address)
            self._on_serving(self)

    def _mark_down(self, cause: str) -> None:
        if self.report.serving or cause != self._logged_cause:
            log.info("replica %s cannot serve: %s", self.name, cause)
            self._logged_cause = cause
        self._apply_report(pb.Report())
        self.prefixes.clear()

    def _migrate_all(self) -> None:
        for request in list(self.inflight):
            request.migrate()

    def _migrate_where_possible(self) -> None:
        for request in list(self.inflight):
            request.migrate_if_capacity()

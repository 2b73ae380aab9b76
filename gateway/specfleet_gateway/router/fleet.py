"""The set of replicas that a gateway knows, and the wait for one to serve."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, TypeVar

from specfleet_api.generation import ModelInfo, Overloaded, Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.router.load_balancer import LoadBalancer
from specfleet_gateway.router.replica import Replica

ReplicaT = TypeVar("ReplicaT", bound=Replica)

_RETRY_S = 0.5
"""How often a held request tries the replicas again, if no new one starts to serve."""


class Endpoint(NamedTuple):
    """An engine's address, and the state of its pod."""

    address: str
    ready: bool = False
    terminating: bool = False
    model: str = ""
    """The model that the pod is to serve, if that is known."""
    canary_weight: float | None = None
    """None unless the pod is a canary. See `Replica.canary_weight`."""

    @property
    def is_stable(self) -> bool:
        return self.canary_weight is None


class Fleet(Generic[ReplicaT]):
    """Keeps one `Replica` for each endpoint, and holds requests while none of them can serve."""

    def __init__(
        self,
        model: str,
        settings: GatewaySettings,
        balancer: LoadBalancer,
        connect: Callable[[str, str, Callable[[Replica], None]], ReplicaT],
    ) -> None:
        """`model`, which may be empty, is the one that replicas are expected to serve.

        `connect` makes a replica of a name, an address, and a function to call when it starts to serve.
        """
        self.balancer = balancer
        self.replicas: dict[str, ReplicaT] = {}
        self.synced = asyncio.Event()
        """Set once a replica serves, or it is known that none is ready. Until then the gateway is not ready."""
        self._expected_model = model
        self._last_served = ModelInfo("", max_model_len=0, fingerprint="")
        """That of the latest stable replica to start serving."""
        self._expected_adapters: Collection[str] | None = None
        self._held_by_caller: Counter[str] = Counter()
        self._settings = settings
        self._connect = connect
        self._replica_started = asyncio.Event()

    def update(
        self, endpoints: Mapping[str, Endpoint], expected_model: str = "", adapters: Collection[str] | None = None
    ) -> None:
        """Makes the replicas match the complete set of endpoints, which are keyed by name.

        `expected_model`, if it is known, is the one that a new replica would serve, and `adapters` are the names of its
        adapters. Where those are not known, each replica is expected to come back with the adapters that it had.
        """
        self._expected_model = expected_model or self._expected_model
        self._expected_adapters = adapters
        for name, replica in list(self.replicas.items()):
            if name not in endpoints or endpoints[name].address != replica.address:
                self.replicas.pop(name).close()
        for name, endpoint in endpoints.items():
            if name not in self.replicas:
                self.replicas[name] = self._connect(name, endpoint.address, self._on_serving)
                self.replicas[name].model = endpoint.model
            self.replicas[name].terminating = endpoint.terminating
            self.replicas[name].canary_weight = endpoint.canary_weight
        if not any(endpoint.ready and endpoint.is_stable for endpoint in endpoints.values()):
            self.synced.set()

    @property
    def held_requests(self) -> int:
        return self._held_by_caller.total()

    @property
    def has_canary(self) -> bool:
        return any(replica.canary_weight for replica in self.replicas.values())

    @property
    def model(self) -> ModelInfo:
        """What the replicas serve or, if none serves, what they will.

        In a rollout there may be several models. A canary's is among the others while a stable replica serves.
        """
        serving = self.serving()
        reports = [replica.report for replica in serving]
        names = sorted({report.model for report in reports}) or self._awaited_models()
        leading = [replica.report for replica in serving if replica.is_stable] or reports
        choices = sorted({report.model for report in leading}) or names
        name = next(each for each in (self._expected_model, self._last_served.name, *choices) if each in choices)
        others = tuple(each for each in names if each != name)
        known: list[pb.Report | ModelInfo] = [report for report in leading if report.model == name]
        if not known and name == self._last_served.name:
            known = [self._last_served]
        longest = max(known, key=lambda each: each.max_model_len, default=pb.Report())
        return ModelInfo(
            name,
            longest.max_model_len,
            longest.fingerprint,
            others,
            adapters=self._adapters(serving),
            pending_adapters=frozenset(each for report in reports for each in report.pending_adapters),
        )

    def serving(self, fingerprint: str = "", model: str = "") -> list[ReplicaT]:
        """Returns the replicas that can take a request for a model or an adapter. An empty argument matches any."""
        return [
            replica
            for replica in self.replicas.values()
            if replica.serving
            and (model in ("", replica.report.model) or model in replica.adapters)
            and (not fingerprint or fingerprint == replica.fingerprint_of(model))
        ]

    def awaits_adapter(self, name: str) -> bool:
        """Whether a replica that serves is loading this adapter."""
        return any(name in replica.report.pending_adapters for replica in self.serving())

    async def hold(self, since: float, admitted: bool, model: str, caller: str) -> None:
        """Waits until a replica starts to serve, or it is time to try the others again.

        Raises `Unavailable` once the hold timeout has passed, counted from `since` on the monotonic clock. Raises
        `Overloaded` if too many requests are held, but never for one that was `admitted` and is resuming. Those with
        the same `caller` count as one.
        """
        remaining_s = since + self._settings.hold_timeout - time.monotonic()
        if remaining_s <= 0:
            of_model = f" of {model}" if model else ""
            raise Unavailable(f"no replica{of_model} could take the request in {self._settings.hold_timeout} s")
        held = self._held_by_caller
        if len(held) >= self._settings.max_held and caller not in held and not admitted:
            raise Overloaded(f"{len(held)} requests are already waiting for a replica to start; try again shortly")
        held[caller] += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(remaining_s, _RETRY_S)):
                    await self._replica_started.wait()
        finally:
            held[caller] -= 1
            if not held[caller]:
                del held[caller]

    def _adapters(self, serving: list[ReplicaT]) -> dict[str, str]:
        """The digest of each adapter that a replica serves or, if none serves, will. It is empty where not known."""
        if not serving and self._expected_adapters is not None:
            return dict.fromkeys(self._expected_adapters, "")
        adapters: dict[str, str] = {}
        for replica in serving or self.replicas.values():
            adapters |= replica.adapters
        return adapters

    def _awaited_models(self) -> list[str]:
        """Returns the models to hold requests for while no replica serves."""
        last = self._last_served.name
        stable = [replica for replica in self.replicas.values() if replica.is_stable]
        declared = {replica.model for replica in stable if not replica.terminating}
        if last and last in declared:  # It is known to work, whereas a newer name may be a mistake.
            return [last]
        names = {model or last for model in declared} | {self._expected_model}
        return sorted(names - {""}) or [last]

    def _on_serving(self, replica: Replica) -> None:
        report = replica.report
        if replica.is_stable:
            self._last_served = ModelInfo(report.model, report.max_model_len, report.fingerprint)
            self.synced.set()
        # Wakes the requests that are held. Later ones wait for the next replica.
        self._replica_started.set()
        self._replica_started = asyncio.Event()

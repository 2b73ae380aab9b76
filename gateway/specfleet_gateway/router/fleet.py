"""The set of replicas that a gateway knows, and the wait for one to serve."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from specfleet_api.generation import ModelInfo, Overloaded, Unavailable
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.router.load_balancer import LoadBalancer
from specfleet_gateway.router.replica import Metadata, Replica, ReplicaTimeouts

_RETRY_S = 0.5
"""How often a held request tries the replicas again, if no new one starts to serve."""


class Endpoint(NamedTuple):
    """An engine's gRPC address, and the state of its pod."""

    address: str
    ready: bool = False
    terminating: bool = False


class Fleet:
    """Keeps one `Replica` for each endpoint, and holds requests while none of them can serve."""

    def __init__(
        self,
        model: str,
        settings: GatewaySettings,
        credentials: Metadata,
        balancer: LoadBalancer,
        timeouts: ReplicaTimeouts | None = None,
    ) -> None:
        """`model` is the name to serve. If it is empty, the name is that of the latest replica to start serving."""
        self.balancer = balancer
        self.replicas: dict[str, Replica] = {}
        self.held_requests = 0
        self.synced = asyncio.Event()
        """Set once a replica serves, or it is known that none is ready. Until then the gateway is not ready."""
        self._configured_model = model
        self._model = ModelInfo(model, max_model_len=0, fingerprint="")
        self._settings = settings
        self._credentials = credentials
        self._timeouts = timeouts or ReplicaTimeouts()
        self._replica_started = asyncio.Event()

    def update(self, endpoints: Mapping[str, Endpoint]) -> None:
        """Makes the replicas match the complete set of endpoints, which are keyed by name."""
        for name, replica in list(self.replicas.items()):
            if name not in endpoints or endpoints[name].address != replica.address:
                self.replicas.pop(name).close()
        for name, endpoint in endpoints.items():
            if name not in self.replicas:
                self.replicas[name] = Replica(
                    name,
                    endpoint.address,
                    credentials=self._credentials,
                    timeouts=self._timeouts,
                    on_serving=self._on_serving,
                )
            self.replicas[name].terminating = endpoint.terminating
        if not any(endpoint.ready for endpoint in endpoints.values()):
            self.synced.set()

    @property
    def model(self) -> ModelInfo:
        """The served model, with the names of any others that replicas run during a rollout."""
        others = {replica.report.model for replica in self.serving()} - {self._model.name}
        return replace(self._model, others=tuple(sorted(others))) if others else self._model

    def serving(self, fingerprint: str = "", model: str = "") -> list[Replica]:
        """Returns the replicas that can take a request. An empty `fingerprint` or `model` matches any."""
        return [
            replica
            for replica in self.replicas.values()
            if replica.serving
            and model in ("", replica.report.model)
            and fingerprint in ("", replica.report.fingerprint)
        ]

    async def hold(self, since: float, admitted: bool, model: str) -> None:
        """Waits until a replica starts to serve, or it is time to try the others again.

        Raises `Unavailable` once the hold timeout has passed, counted from `since` on the monotonic clock. Raises
        `Overloaded` if too many requests are held, but never for one that was `admitted` and is resuming.
        """
        remaining_s = since + self._settings.hold_timeout - time.monotonic()
        if remaining_s <= 0:
            of_model = f" of {model}" if model else ""
            raise Unavailable(f"no replica{of_model} could take the request in {self._settings.hold_timeout} s")
        if self.held_requests >= self._settings.max_held and not admitted:
            raise Overloaded(
                f"{self.held_requests} requests are already waiting for a replica to start; try again shortly"
            )
        self.held_requests += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(remaining_s, _RETRY_S)):
                    await self._replica_started.wait()
        finally:
            self.held_requests -= 1

    def _on_serving(self, replica: Replica) -> None:
        report = replica.report
        if self._configured_model in ("", report.model):
            self._model = ModelInfo(report.model, report.max_model_len, report.fingerprint)
        self.synced.set()
        # Wakes the requests that are held. Later ones wait for the next replica.
        self._replica_started.set()
        self._replica_started = asyncio.Event()

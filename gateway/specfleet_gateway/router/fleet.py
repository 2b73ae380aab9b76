"""The replicas that a gateway knows, and the wait for one."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from specfleet_api.generation import ModelInfo, Overloaded, Unavailable
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.router.load_balancer import Placement
from specfleet_gateway.router.replica import Metadata, Replica

_RETRY_S = 0.5


class Member(NamedTuple):
    address: str
    ready: bool = False
    stopping: bool = False


class Fleet:
    def __init__(self, model: str, settings: GatewaySettings, credentials: Metadata, placement: Placement) -> None:
        self._expected, self._model, self.placement = model, ModelInfo(model, 0, ""), placement
        self.replicas: dict[str, Replica] = {}
        self.held = 0
        self.useful = asyncio.Event()
        """Set once a replica serves, or it is known that none is ready."""
        self._settings, self._credentials = settings, credentials
        self._arrival = asyncio.Event()

    def update(self, members: Mapping[str, Member]) -> None:
        for name, replica in list(self.replicas.items()):
            if name not in members or members[name].address != replica.address:
                self.replicas.pop(name).close()
        for name, member in members.items():
            if name not in self.replicas:
                self.replicas[name] = Replica(name, member.address, self._credentials, self._on_serving)
            self.replicas[name].stopping = member.stopping
        if not any(member.ready for member in members.values()):
            self.useful.set()

    @property
    def model(self) -> ModelInfo:
        others = {one.report.model for one in self.serving()} - {self._model.name}
        return replace(self._model, others=tuple(sorted(others))) if others else self._model

    def serving(self, fingerprint: str = "", model: str = "") -> list[Replica]:
        found = (one for one in self.replicas.values() if one.serving and model in ("", one.report.model))
        return [one for one in found if fingerprint in ("", one.report.fingerprint)]

    async def hold(self, since: float, admitted: bool, model: str) -> None:
        """Waits a little for a replica. A request that has been admitted is never turned away for their number."""
        if (left_s := since + self._settings.hold_timeout - time.monotonic()) <= 0:
            whose = f" of {model}" if model else ""
            raise Unavailable(f"no replica{whose} could take the request in {self._settings.hold_timeout} s")
        if self.held >= self._settings.max_held and not admitted:
            raise Overloaded(f"{self.held} requests are already waiting for a replica to start; try again shortly")
        with self._holding():
            async with asyncio.timeout(min(left_s, _RETRY_S)):
                await self._arrival.wait()

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        self.held += 1
        try:
            with contextlib.suppress(TimeoutError):
                yield
        finally:
            self.held -= 1

    def _on_serving(self, replica: Replica) -> None:
        report = replica.report
        if self._expected in ("", report.model):
            self._model = ModelInfo(report.model, report.max_model_len, report.fingerprint)
        self.useful.set()
        self._arrival.set()
        self._arrival = asyncio.Event()

"""One engine, as its own reports describe it."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

import grpc

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import GenerationStub, ReplicaStub
from specfleet_gateway.router.relay import Relay

log = logging.getLogger(__name__)

SILENCE_S = 10
"""An engine reports several times a second. One that is silent for this long is frozen, or its machine has gone."""
HAND_OVER_S = 5
"""How long requests stay on a draining engine. Short ones finish, and are spared computing their prompts again."""
_RETRY_S = 0.2
_SPARE_CALLS = 32
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    # A fixed window, so that what a slow client has yet to read stays on the engine.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
]

Metadata = tuple[tuple[str, str], ...]


class InflightRequest(Protocol):
    def leave(self) -> None:
        """Goes on elsewhere."""

    def leave_if_welcome(self) -> None:
        """The same, if another replica has room for it."""


class Replica:
    def __init__(self, name: str, address: str, credentials: Metadata, on_serving: Callable[["Replica"], None]) -> None:
        self.name, self.address, self.credentials = name, address, credentials
        self.report = pb.Report()
        self.prefixes: set[int] = set()
        self.guests: set[InflightRequest] = set()
        """This gateway's requests on it."""
        self.stopping = False
        """Set when its pod is deleted, which is seconds before the engine drains."""
        self.intake = (0.0, 0.0)
        """`Placement`'s memory."""
        self._others = 0
        self._spare: list[Relay] = []
        self._on_serving = on_serving
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self.generation = GenerationStub(self._channel)
        self._watcher = asyncio.create_task(self._watch())

    @property
    def serving(self) -> bool:
        return self.report.serving and not self.stopping

    @property
    def load(self) -> int:
        return len(self.guests) + self._others

    def relay(self) -> Relay:
        """A call that carries no request."""
        while self._spare:
            if not (call := self._spare.pop()).done():
                return call
        return Relay(self.generation.Relay(metadata=self.credentials))

    def take_back(self, call: Relay) -> None:
        if self.serving and len(self._spare) < _SPARE_CALLS:
            self._spare.append(call)
        else:
            call.cancel()

    def close(self) -> None:
        self._watcher.cancel()

    async def _watch(self) -> None:
        complaint = ""
        try:
            while True:
                try:
                    await self._follow()
                    cause = "it has stopped"
                except TimeoutError:
                    cause = f"it has been silent for {SILENCE_S} s"
                    self._send_guests_away()
                except grpc.aio.AioRpcError as error:
                    cause = error.code().name
                if self.report.serving or cause != complaint:
                    log.info("replica %s cannot serve: %s", self.name, complaint := cause)
                self._take(pb.Report())
                self.prefixes.clear()
                await asyncio.sleep(_RETRY_S)
        finally:
            self._take(pb.Report())
            self._send_guests_away()
            await self._channel.close()

    async def _follow(self) -> None:
        call, served_at = ReplicaStub(self._channel).Watch(pb.Empty(), metadata=self.credentials), time.monotonic()
        try:
            async with asyncio.timeout(SILENCE_S) as silence:
                async for report in call:
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_S)
                    self._take(report)
                    if report.serving:
                        served_at = time.monotonic()
                    elif time.monotonic() - served_at > HAND_OVER_S:
                        for guest in list(self.guests):
                            guest.leave_if_welcome()
        finally:
            call.cancel()

    def _take(self, report: pb.Report) -> None:
        before, self.report = self.report, report
        self.prefixes.update(report.gained)
        self.prefixes.difference_update(report.lost)
        self._others = max(0, report.running + report.waiting - len(self.guests))
        while self._spare and not report.serving:
            self._spare.pop().cancel()
        if report.serving and not before.serving:
            log.info("replica %s serves at %s", self.name, self.address)
            self._on_serving(self)

    def _send_guests_away(self) -> None:
        for guest in list(self.guests):
            guest.leave()

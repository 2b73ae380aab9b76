"""The gateway's gRPC connection to one bundled engine, which streams its state."""

import asyncio
import time
from collections.abc import Callable

import grpc

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import GenerationStub, ReplicaStub
from specfleet_gateway.router.relay import Relay
from specfleet_gateway.router.replica import Replica, ReplicaTimeouts

_RECONNECT_S = 0.2
"""The pause before a watch that has ended is opened again."""
_MAX_IDLE_RELAYS = 32
"""How many idle calls stay open for later requests."""
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    # A fixed flow-control window, so that what a slow client has yet to read stays on the engine.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
]

Metadata = tuple[tuple[str, str], ...]


class GrpcReplica(Replica):
    """Applies the engine's reports, and keeps the calls that carry requests to it."""

    def __init__(
        self,
        name: str,
        address: str,
        on_serving: Callable[[Replica], None],
        *,
        credentials: Metadata = (),
        timeouts: ReplicaTimeouts | None = None,
        needs_tenants: bool = False,
    ) -> None:
        super().__init__(name, address, on_serving, needs_tenants=needs_tenants)
        self.credentials = credentials
        self._idle_relays: list[Relay] = []
        self._timeouts = timeouts or ReplicaTimeouts()
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self.generation = GenerationStub(self._channel)
        self._watcher = asyncio.create_task(self._watch_forever())

    def acquire_relay(self) -> Relay:
        """Returns an idle call to the engine, and opens one if there is none."""
        while self._idle_relays:
            relay = self._idle_relays.pop()
            if not relay.done():
                return relay
        return Relay(self.generation.Relay(metadata=self.credentials))

    def release_relay(self, relay: Relay) -> None:
        """Keeps a call whose request has finished, for the next request."""
        if self.serving and len(self._idle_relays) < _MAX_IDLE_RELAYS:
            self._idle_relays.append(relay)
        else:
            relay.cancel()

    def close(self) -> None:
        self._watcher.cancel()

    async def _watch_forever(self) -> None:
        try:
            while True:
                try:
                    await self._watch()
                    cause = "it has stopped"
                except TimeoutError:
                    cause = f"it has been silent for {self._timeouts.silence_s} s"
                    self._migrate_all()
                except grpc.aio.AioRpcError as error:
                    cause = error.code().name
                self._mark_down(cause)
                await asyncio.sleep(_RECONNECT_S)
        finally:
            self._apply_report(pb.Report())
            self._migrate_all()
            await self._channel.close()

    async def _watch(self) -> None:
        """Applies reports until their stream ends. Raises `TimeoutError` if the engine falls silent."""
        call = ReplicaStub(self._channel).Watch(pb.Empty(), metadata=self.credentials)
        last_serving_at = time.monotonic()
        try:
            async with asyncio.timeout(self._timeouts.silence_s) as deadline:
                async for report in call:
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeouts.silence_s)
                    self._apply_report(report)
                    if report.serving:
                        last_serving_at = time.monotonic()
                    elif time.monotonic() - last_serving_at > self._timeouts.drain_grace_s:
                        self._migrate_where_possible()
        finally:
            call.cancel()

    def _apply_report(self, report: pb.Report) -> None:
        super()._apply_report(report)
        if not report.serving:
            while self._idle_relays:
                self._idle_relays.pop().cancel()

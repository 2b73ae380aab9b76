"""The HTTP and gRPC ports of a front end: binding, health and an orderly close."""

import asyncio
import socket
from collections.abc import Callable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry
from starlette.types import ASGIApp

from specfleet_api.generation import MAX_LOGPROBS
from specfleet_api.listening import listen
from specfleet_api.proto.specfleet_pb2_grpc import add_GenerationServicer_to_server
from specfleet_api.settings import StartupError, address
from specfleet_gateway.generator import MAX_REQUEST_BYTES, Generator
from specfleet_gateway.grpc.interceptor import DecodingInterceptor
from specfleet_gateway.grpc.reply_writer import WriteLimits
from specfleet_gateway.grpc.service import SERVICE_NAME, GenerationService
from specfleet_gateway.openai.base_app import Probes
from specfleet_gateway.server.app import create_app
from specfleet_gateway.server.http_server import HttpServer
from specfleet_gateway.server.port_limits import CLOSE_GRACE_S, PortLimits
from specfleet_gateway.util.auth import ApiKey
from specfleet_gateway.util.reply_buffers import ReplyBuffers

GRPC_IDLE_S = 60
"""A gRPC connection with no call for this long is asked to close. Its client reconnects by itself."""
_MAX_CALLS_PER_CONNECTION = 16_384
"""A gateway carries all of its requests to an engine on one connection."""


class Ports:
    """An HTTP port for an application, and a gRPC port. It binds both on creation, or raises `StartupError`."""

    def __init__(
        self,
        app: ASGIApp,
        probes: Probes,
        *,
        host: str,
        port: int,
        grpc_port: int,
        limits: PortLimits,
        websockets: Callable[[], asyncio.Protocol] | None = None,
    ) -> None:
        listener = bind(host, port, "--port")
        self.host, bound_port = listener.getsockname()[:2]
        self.url = f"http://{address(self.host, bound_port)}"
        self._grpc, self.grpc_address = grpc_server(self.host, grpc_port, "--grpc-port", limits=limits)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        self._probes = probes
        self._http = HttpServer(app, listener, limits, websockets)

    @property
    def rpc_server(self) -> grpc.aio.Server:
        """The gRPC server, to which further services can be added before `start`."""
        return self._grpc

    async def start(self) -> None:
        await self.set_serving(False)
        await self._grpc.start()
        self._http.start()

    async def set_serving(self, serving: bool) -> None:
        """Sets the status of the gRPC health service. HTTP's `/health` asks the generator instead."""
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)

    def live_while(self, check: Callable[[], None]) -> None:
        """Makes `/livez` fail while `check` raises `Unavailable`."""
        self._probes.check_alive = check

    def retire(self) -> None:
        """Fails `/health` from now on, while requests are still taken."""
        self._probes.retiring = True

    async def drain(self) -> None:
        """Fails the health checks, and waits until the HTTP clients that are connected have their replies."""
        self.retire()
        await asyncio.gather(self._http.drain(), self.set_serving(False))

    async def close(self) -> None:
        await asyncio.gather(self._http.close(), self._grpc.stop(CLOSE_GRACE_S))


class FrontEnd(Ports):
    """Serves a `Generator` on both ports."""

    def __init__(
        self,
        generator: Generator,
        registry: CollectorRegistry,
        aliases: Sequence[str],
        host: str,
        port: int,
        grpc_port: int,
        api_key: ApiKey | None = None,
        limits: PortLimits | None = None,
        max_logprobs: int = MAX_LOGPROBS,
        buffers: ReplyBuffers | None = None,
        gateway_token: ApiKey | None = None,
    ) -> None:
        limits = limits or PortLimits()
        buffers = buffers or ReplyBuffers()
        probes = Probes()
        app = create_app(
            generator,
            registry,
            aliases=aliases,
            api_key=api_key,
            probes=probes,
            max_logprobs=max_logprobs,
            buffers=buffers,
            gateway_token=gateway_token,
        )
        super().__init__(app, probes, host=host, port=port, grpc_port=grpc_port, limits=limits)
        write_limits = WriteLimits(buffers, limits.stalled_s, port=int(self.grpc_address.rpartition(":")[2]))
        service = GenerationService(generator, aliases, api_key, write_limits, gateway_token=gateway_token)
        add_GenerationServicer_to_server(service, self._grpc)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)


def grpc_server(
    host: str, port: int, flag: str, extra_options: Sequence[tuple[str, int]] = (), limits: PortLimits | None = None
) -> tuple[grpc.aio.Server, str]:
    """Returns a server that is bound but not started, and its address. `flag` names the port in an error."""
    # gRPC does not say why a bind failed, so try the port with a socket first.
    bind(host, port, flag).close()
    limits = limits or PortLimits()
    options = [
        # With gRPC's default of SO_REUSEPORT, a second server would share the port and take half of the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ("grpc.max_allowed_incoming_connections", limits.grpc_connections),
        ("grpc.server_handshake_timeout_ms", int(1000 * limits.header_s)),
        ("grpc.max_connection_idle_ms", 1000 * GRPC_IDLE_S),
        ("grpc.max_concurrent_streams", _MAX_CALLS_PER_CONNECTION),
    ]
    interceptor = DecodingInterceptor(limits.message_s)
    server = grpc.aio.server(options=[*options, *extra_options], interceptors=[interceptor])
    try:
        bound_port = server.add_insecure_port(address(host, port))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address(host, port)}; choose another {flag}") from error
    return server, address(host, bound_port)


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Returns a listening socket. `flag` names the port in an error."""
    try:
        return listen(host, port)
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"--host {host!r} is not an address: {error}") from error
    except OSError as error:
        cause = f"cannot listen on {address(host, port)}: {error.strerror}"
        raise StartupError(f"{cause}; choose another {flag} or --host") from error

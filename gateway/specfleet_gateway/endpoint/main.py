"""The process behind `specfleet endpoint`: it listens, follows its config, serves and drains."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector

from specfleet_api.endpoint_config import ADMIN_PORT
from specfleet_api.settings import HTTP_PORT, GatewaySettings, address
from specfleet_gateway.endpoint.app import admin_app, api_app
from specfleet_gateway.endpoint.config_file import ConfigFile
from specfleet_gateway.endpoint.member import Surroundings
from specfleet_gateway.endpoint.realtime import websockets
from specfleet_gateway.endpoint.shares import Shares
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.openai.base_app import Probes
from specfleet_gateway.router.main import prepare_process
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_gateway.server.http_server import HttpServer
from specfleet_gateway.server.listeners import bind
from specfleet_gateway.server.port_limits import PortLimits
from specfleet_gateway.server.signals import first_signal
from specfleet_gateway.server.tls import ReloadingCertificate
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.gc_tuning import collect_periodically, tune_gc
from specfleet_gateway.util.reply_buffers import ReplyBuffers

if TYPE_CHECKING:
    from specfleet_gateway.endpoint.cluster import Cluster

log = logging.getLogger(__name__)

_ADMIN_CONNECTIONS = 256


@dataclass(frozen=True)
class EndpointOptions:
    """What an endpoint starts with. All else is in its config."""

    config: Path
    host: str = "127.0.0.1"
    port: int = HTTP_PORT
    admin_port: int = ADMIN_PORT
    resource: tuple[str, str] | None = None
    """The namespace and the name of its SpeculativeEndpoint."""
    kubeconfig: str | None = None
    tls: tuple[Path, Path] | None = None
    """The certificate and its key."""
    replica_timeouts: ReplicaTimeouts = field(default_factory=ReplicaTimeouts)


class Running(NamedTuple):
    state: EndpointState
    url: str
    admin_url: str
    tasks: list[asyncio.Task[None]]
    """One is done only if it has failed for good."""


async def serve(settings: GatewaySettings, options: EndpointOptions) -> None:
    """Serves until a signal, and then drains. Raises `StartupError`."""
    prepare_process()
    telemetry = Telemetry("specfleet-endpoint", log_requests=True)
    signalled = first_signal()
    async with running(settings, options, telemetry) as endpoint:
        tune_gc()
        collector = asyncio.create_task(collect_periodically())
        log.info("listening on %s admin=%s", endpoint.url, endpoint.admin_url)
        done, _ = await asyncio.wait([signalled, *endpoint.tasks], return_when=asyncio.FIRST_COMPLETED)
        log.info("draining; a second signal exits at once")
    collector.cancel()
    telemetry.close()
    for each in done:
        each.result()


@contextlib.asynccontextmanager
async def running(settings: GatewaySettings, options: EndpointOptions, telemetry: Telemetry) -> AsyncIterator[Running]:
    """Serves for as long as the context lasts. Leaving it drains."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    cluster = await _join_cluster(options)
    surroundings = Surroundings(
        settings,
        Shares(settings),
        ReplyBuffers(),
        telemetry,
        timeouts=options.replica_timeouts,
        watch_pods=cluster.watch_engines if cluster else None,
    )
    async with contextlib.AsyncExitStack() as stack:
        certificate = ReloadingCertificate(*options.tls, registry) if options.tls else None
        listener = stack.enter_context(bind(options.host, options.port, "--port"))
        admin_listener = stack.enter_context(bind(options.host, options.admin_port, "--admin-port"))
        state = EndpointState(options.resource[1] if options.resource else "", surroundings, registry)
        stack.push_async_callback(state.close)
        jobs = [ConfigFile(options.config, state.configure, registry).run(), state.run(), state.peers.run()]
        if certificate:
            jobs.append(certificate.run())
        if cluster:
            jobs.append(cluster.watch_peers(state.set_peer_pods))
        tasks = [asyncio.create_task(job) for job in jobs]
        for task in tasks:
            stack.callback(task.cancel)

        probes = Probes()
        tls = certificate.context if certificate else None
        api = HttpServer(api_app(state, probes), listener, PortLimits(), websockets(state), tls=tls)
        admin = HttpServer(admin_app(state, probes, registry), admin_listener, PortLimits(_ADMIN_CONNECTIONS))
        for server in (admin, api):
            server.start()
            stack.push_async_callback(server.close)
        yield Running(state, _url("https" if tls else "http", listener), _url("http", admin_listener), tasks)

        probes.retiring = True
        await asyncio.gather(state.drain(), api.drain())
        await api.drain()  # A kept connection may have brought a request while WebSockets ended.


async def _join_cluster(options: EndpointOptions) -> "Cluster | None":
    if not options.resource:
        return None
    # The Kubernetes client is slow to import, and a fixed set of engines does not need it.
    from specfleet_gateway.endpoint.cluster import Cluster

    return await Cluster.join(options.kubeconfig, *options.resource)


def _url(scheme: str, listener: socket.socket) -> str:
    return f"{scheme}://{address(*listener.getsockname()[:2])}"

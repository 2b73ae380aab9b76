"""The process behind `specfleet gateway`: it listens, finds the replicas, serves and drains."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics

from specfleet_api.generation import MAX_LOGPROBS
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import GRPC_PORT, HTTP_PORT, GatewaySettings, StartupError
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Endpoint, Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import LoadBalancer
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_gateway.router.router import Router
from specfleet_gateway.server.listeners import FrontEnd, Ports
from specfleet_gateway.server.port_limits import STALLED_S, PortLimits
from specfleet_gateway.server.signals import first_signal
from specfleet_gateway.telemetry.request_log import JsonFormatter, Telemetry
from specfleet_gateway.telemetry.tracebacks import withhold_logged_messages
from specfleet_gateway.util.auth import ApiKey, normalize_key
from specfleet_gateway.util.gc_tuning import collect_periodically, tune_gc
from specfleet_gateway.util.gil import share_gil

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GatewayOptions:
    """Where a gateway listens, and how it finds its engines."""

    model: str
    """The model to hold requests for while no engine serves. The engines' Deployment overrides it."""
    aliases: Sequence[str]
    host: str
    port: int
    grpc_port: int
    api_key: str | None = None
    """Clients must send this key, and the gateway sends it to the engines."""
    engines: Sequence[str] = ()
    """The addresses of a fixed set of engines: gRPC ones, or under vLLM, HTTP ones."""
    deployment: tuple[str, str] | None = None
    """The namespace and name of the resource whose pods serve, in place of `engines`."""
    kubeconfig: str | None = None
    runtime: RuntimeName = RuntimeName.SPECFLEET
    """vLLM makes the gateway an HTTP proxy, which can front engines of both runtimes."""
    stalled_s: int = STALLED_S
    max_logprobs: int = MAX_LOGPROBS
    replica_timeouts: ReplicaTimeouts = field(default_factory=ReplicaTimeouts)

    @property
    def authorization(self) -> str:
        """The value of the header that the engines are sent, or ""."""
        return f"Bearer {normalize_key(self.api_key)}" if self.api_key else ""


async def serve(settings: GatewaySettings, options: GatewayOptions, balancer: LoadBalancer) -> None:
    """Serves until a signal, and then drains. Raises `StartupError`."""
    prepare_process()
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    telemetry = Telemetry("specfleet-gateway", log_requests=True)
    build = _build_proxy if options.runtime is RuntimeName.VLLM else _build_router
    fleet, admission, front = build(settings, options, balancer, registry=registry, telemetry=telemetry)
    discovery = await _start_discovery(fleet, options)
    synced: asyncio.Future[Any] = asyncio.ensure_future(fleet.synced.wait())
    signalled = first_signal()
    await front.start()
    tune_gc()
    collector = asyncio.create_task(collect_periodically())
    log.info("listening on %s grpc=%s", front.url, front.grpc_address)

    await asyncio.wait([synced, signalled, discovery], return_when=asyncio.FIRST_COMPLETED)
    await front.set_serving(synced.done())
    await asyncio.wait([signalled, discovery], return_when=asyncio.FIRST_COMPLETED)

    log.info("draining; a second signal exits at once")
    await asyncio.gather(admission.drain(), front.drain())
    await front.drain()  # A kept connection may have brought a request while gRPC calls or WebSockets ended.
    await front.close()
    collector.cancel()
    telemetry.close()
    if discovery.done():
        discovery.result()


def _build_router(
    settings: GatewaySettings,
    options: GatewayOptions,
    balancer: LoadBalancer,
    *,
    registry: CollectorRegistry,
    telemetry: Telemetry,
) -> tuple[Fleet[Any], Admission, Ports]:
    """Builds the gateway that speaks gRPC to bundled engines, and can resume their streams."""
    credentials = (("authorization", options.authorization),) if options.authorization else ()
    connect = partial(GrpcReplica, credentials=credentials, timeouts=options.replica_timeouts)
    fleet = Fleet(options.model, settings, balancer, connect)
    admission = Admission(fleet, settings, registry, telemetry)
    router = Router(fleet, admission, options.aliases)
    front = FrontEnd(router, registry, max_logprobs=options.max_logprobs, **_port_options(options))
    return fleet, admission, front


def _build_proxy(
    settings: GatewaySettings,
    options: GatewayOptions,
    balancer: LoadBalancer,
    *,
    registry: CollectorRegistry,
    telemetry: Telemetry,
) -> tuple[Fleet[Any], Admission, Ports]:
    """Builds the gateway that passes HTTP through."""
    # aiohttp is slow to import, and the other gateway needs it only in a cluster.
    from specfleet_gateway.router.proxy.app import proxy_ports
    from specfleet_gateway.router.proxy.replica import HttpReplica

    connect = partial(HttpReplica, authorization=options.authorization, timeouts=options.replica_timeouts)
    fleet = Fleet(options.model, settings, balancer, connect)
    admission = Admission(fleet, settings, registry, telemetry)
    return fleet, admission, proxy_ports(fleet, admission, registry, **_port_options(options))


def _port_options(options: GatewayOptions) -> dict[str, Any]:
    return {
        "aliases": options.aliases,
        "host": options.host,
        "port": options.port,
        "grpc_port": options.grpc_port,
        "api_key": None if options.api_key is None else ApiKey(options.api_key),
        "limits": PortLimits(stalled_s=options.stalled_s),
    }


async def _start_discovery(fleet: Fleet[Any], options: GatewayOptions) -> asyncio.Future[None]:
    """Supplies the fleet with its endpoints. The future is done only if discovery has failed for good."""
    if not options.deployment:
        fleet.update({address: Endpoint(address) for address in options.engines})
        return asyncio.Future()
    # The Kubernetes client is slow to import, and a fixed set of engines does not need it.
    from specfleet_api.kube.credentials import CredentialsError, load_credentials
    from specfleet_gateway.router.discovery import Discovery

    try:
        await load_credentials(options.kubeconfig)
    except CredentialsError as error:
        raise StartupError(str(error)) from error
    namespace, name = options.deployment
    port = HTTP_PORT if options.runtime is RuntimeName.VLLM else GRPC_PORT
    return asyncio.create_task(Discovery(options.kubeconfig, namespace, name, fleet.update, port=port).run())


def prepare_process() -> None:
    """Sets up the log, the metrics and the GIL."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler])
    withhold_logged_messages()
    logging.getLogger("specfleet_gateway").setLevel(logging.INFO)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    share_gil()

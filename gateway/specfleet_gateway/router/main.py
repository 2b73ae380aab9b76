"""The life of a gateway's process: listen, find the replicas, serve, drain."""

import asyncio
import contextlib
import logging
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics

from specfleet_api.settings import GatewaySettings, StartupError
from specfleet_gateway.router.fleet import Fleet, Member
from specfleet_gateway.router.load_balancer import Placement
from specfleet_gateway.router.router import Router
from specfleet_gateway.server.listeners import FrontEnd
from specfleet_gateway.server.signals import first_signal
from specfleet_gateway.telemetry.request_log import JsonLines, Telemetry
from specfleet_gateway.util.auth import ApiKey, bare_key
from specfleet_gateway.util.gc_tuning import keep_sweeping, tune_gc

log = logging.getLogger(__name__)

STALLED_S = 60


@dataclass(frozen=True)
class Options:
    model: str
    aliases: Sequence[str]
    host: str
    port: int
    grpc_port: int
    api_key: str | None = None
    """Clients must have it, and the engines are sent it."""
    engines: Sequence[str] = ()
    deployment: tuple[str, str] | None = None
    """A resource's namespace and name, in place of `engines`."""
    kubeconfig: str | None = None


async def serve(settings: GatewaySettings, options: Options, placement: Placement) -> None:
    """Raises `StartupError`."""
    _prepare_process()
    registry, telemetry = CollectorRegistry(), Telemetry("specfleet-gateway", log_requests=True)
    ProcessCollector(registry=registry)
    key = None if options.api_key is None else ApiKey(options.api_key)
    credentials = (("authorization", f"Bearer {bare_key(options.api_key)}"),) if options.api_key else ()
    fleet = Fleet(options.model, settings, credentials, placement)
    router = Router(fleet, settings, registry, telemetry)
    finder = await _find(fleet, options)
    front = FrontEnd(router, registry, options.aliases, options.host, options.port, options.grpc_port, key, STALLED_S)
    useful: asyncio.Future[Any] = asyncio.ensure_future(fleet.useful.wait())
    signalled = first_signal()
    await front.start()
    tune_gc()
    sweeper = asyncio.create_task(keep_sweeping())
    log.info("listening on %s grpc=%s", front.url, front.grpc_address)

    await asyncio.wait([useful, signalled, finder], return_when=asyncio.FIRST_COMPLETED)
    await front.set_serving(useful.done())
    await asyncio.wait([signalled, finder], return_when=asyncio.FIRST_COMPLETED)
    log.info("draining; a second signal exits at once")
    await front.set_serving(False)
    await router.drain()
    await front.close()
    sweeper.cancel()
    telemetry.close()
    if finder.done():
        finder.result()


async def _find(fleet: Fleet, options: Options) -> "asyncio.Future[None]":
    if not options.deployment:
        fleet.update({address: Member(address) for address in options.engines})
        return asyncio.Future()
    from specfleet_api.kube.credentials import CredentialsError, load_credentials  # slow to import
    from specfleet_gateway.router.discovery import Discovery

    try:
        await load_credentials(options.kubeconfig)
    except CredentialsError as error:
        raise StartupError(str(error)) from error
    return asyncio.create_task(Discovery(options.kubeconfig, *options.deployment, fleet.update).run())


def _prepare_process() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("specfleet_gateway").setLevel(logging.INFO)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    with contextlib.suppress(ValueError, OSError):  # each stream takes a file, and 1,024 is a common limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

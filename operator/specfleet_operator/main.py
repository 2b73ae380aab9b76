"""The operator's process."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from specfleet_api.kube.credentials import load_credentials
from specfleet_api.resource import KIND
from specfleet_operator import metrics
from specfleet_operator.alerts.receiver import BODY_LIMIT_BYTES, AlertReceiver
from specfleet_operator.alerts.tokens import Tokens
from specfleet_operator.controller.leader_election import Election
from specfleet_operator.controller.reconcile import Reconciler
from specfleet_operator.controller.watch import watch
from specfleet_operator.controller.work_queue import Loop
from specfleet_operator.kube.client import ApiError, Kube
from specfleet_operator.render.images import Images
from specfleet_operator.validation.allowlist import Allowed

log = logging.getLogger(__name__)

_POD_TIMEOUT_S = 2
"""For a scrape and for a `Control` call. Both fit in the default interval."""


@dataclass(frozen=True)
class Options:
    namespace: str | None = None
    """The only one to watch."""
    allowed: Allowed = field(default_factory=Allowed)
    lease: tuple[str, str] | None = None
    """Its namespace and name. Without one, this must be the only operator."""
    lease_duration_s: int = 15
    pod: str | None = None
    """The pod that this process runs in, in the Lease's namespace."""
    alert_secret: tuple[str, str] | None = None
    """Its namespace and name. Without one, there is no `/alerts`."""
    alert_expiry_s: float = 900


async def run(
    kubeconfig: str | None, images: Images, interval_s: float, host: str, port: int, options: Options | None = None
) -> None:
    """Runs until the process is told to end."""
    options = options or Options()
    async with AsyncExitStack() as stack:

        async def connect() -> Kube:
            """The passes, the alerts and the Lease each have a client, so that none queues behind another."""
            kube = Kube(kubeconfig, await load_credentials(kubeconfig))
            stack.push_async_callback(kube.close)
            return kube

        kube = await connect()
        # No limit on connections, or pods that hang would keep the others from being scraped.
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        loop = Loop(
            kube, interval_s, lambda: Reconciler(kube, session, images, _POD_TIMEOUT_S, options.allowed), leading=False
        )
        stack.push_async_callback(loop.close)

        started = asyncio.Event()
        app = _application(loop, started)
        if options.alert_secret:
            client = await connect()
            tokens = Tokens(client, *options.alert_secret)
            app.router.add_post(
                "/alerts", AlertReceiver(client, loop, tokens, options.alert_expiry_s, options.namespace).handle
            )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, port).start()

        await _wait_for_crd(kube, options.namespace)
        where = f"the namespace {options.namespace}" if options.namespace else "every namespace"
        log.info("watching %s, with a pass every %g s", where, interval_s)
        if options.lease is None:
            loop.lead()
            started.set()
            await watch(loop, kubeconfig, options.namespace)
            return
        election = Election(await connect(), *options.lease, options.lease_duration_s, options.pod)
        async with asyncio.TaskGroup() as tasks:
            electing = tasks.create_task(election.run(loop, started))
            await watch(loop, kubeconfig, options.namespace, on_stop=electing.cancel)
            if not electing.cancelling():
                electing.cancel()


def _application(loop: Loop, started: asyncio.Event) -> web.Application:
    registry = metrics.registry(loop)

    async def page(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(registry), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    app = web.Application(client_max_size=BODY_LIMIT_BYTES)
    app.router.add_get("/livez", _check(lambda: loop.alive))
    app.router.add_get("/health", _check(started.is_set))
    app.router.add_get("/metrics", page)
    return app


def _check(passes: Callable[[], bool]) -> Handler:
    async def handler(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if passes() else web.Response(status=503, text="not ok\n")

    return handler


async def _wait_for_crd(kube: Kube, namespace: str | None) -> None:
    """kopf looks for the resource only once, and an install starts the operator together with its CRD and role."""
    while True:
        try:
            await kube.list(KIND, namespace)
            return
        except ApiError as error:
            log.warning("cannot list %ss yet; is the chart installed? %s", KIND, error)
            await asyncio.sleep(2)

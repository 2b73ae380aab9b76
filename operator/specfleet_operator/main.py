"""Starts the operator: its clients, the work queue, the HTTP server, leader election and the watches."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from specfleet_api.kube.credentials import load_credentials
from specfleet_api.listening import listen
from specfleet_operator.alerts.receiver import BODY_LIMIT_BYTES, AlertReceiver
from specfleet_operator.alerts.tokens import AlertTokens
from specfleet_operator.controller.collector import build_registry
from specfleet_operator.controller.endpoint_reconcile import EndpointReconciler
from specfleet_operator.controller.endpoints import Endpoints
from specfleet_operator.controller.leader_election import LeaderElection
from specfleet_operator.controller.reconcile import Reconciler
from specfleet_operator.controller.watch import WatchBroken, wait_until_watchable, watch
from specfleet_operator.controller.work_queue import WorkQueue, WorkQueues
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.render.images import ImagePolicy
from specfleet_operator.validation.allowlist import Allowlist

log = logging.getLogger(__name__)

_POD_TIMEOUT_S = 2
"""The timeout of a scrape and of a `Control` call. Both fit in the default interval."""
_INTERVALS_PER_CHECK = 12
"""How seldom the resources are listed, to check that the watch misses none."""
_LEAST_CHECK_S = 10


@dataclass(frozen=True)
class Options:
    """The settings of `specfleet operator` that can be left out."""

    namespace: str | None = None
    """The only namespace to watch. None is all."""
    allowed: Allowlist = field(default_factory=Allowlist)
    lease: tuple[str, str] | None = None
    """The Lease's namespace and name. Without one, this must be the only operator."""
    lease_duration_s: int = 15
    pod: str | None = None
    """The pod that this process runs in, in the Lease's namespace."""
    alert_secret: tuple[str, str] | None = None
    """The namespace and name of the Secret of tokens. Without one, there is no `/alerts`."""
    alert_expiry_s: float = 900


async def run(
    kubeconfig: str | None, images: ImagePolicy, *, interval_s: float, host: str, port: int, options: Options
) -> None:
    """Runs until the process is told to end, or raises `WatchBroken`."""
    async with AsyncExitStack() as stack:

        async def connect() -> KubeClient:
            """The passes, the alerts and the Lease each have a client, so that none queues behind another."""
            kube = KubeClient(kubeconfig, await load_credentials(kubeconfig))
            stack.push_async_callback(kube.close)
            return kube

        kube = await connect()
        # No limit on connections, or pods that hang would keep the others from being scraped.
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        queue, endpoints = _controllers(kube, session, images, options.allowed, interval_s=interval_s)
        queues = WorkQueues(queue, endpoints.queue)
        stack.push_async_callback(queues.close)

        started = asyncio.Event()
        app = _application(build_registry(queue, endpoints.queue), queues, started)
        if options.alert_secret:
            client = await connect()
            tokens = AlertTokens(client, *options.alert_secret)
            receiver = AlertReceiver(
                client, queue, tokens, expiry_s=options.alert_expiry_s, namespace=options.namespace
            )
            app.router.add_post("/alerts", receiver.handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listen(host, port)).start()

        await wait_until_watchable(kube, options.namespace)
        where = f"the namespace {options.namespace}" if options.namespace else "every namespace"
        log.info("watching %s, with a pass every %g s", where, interval_s)
        check_every_s = max(_LEAST_CHECK_S, _INTERVALS_PER_CHECK * interval_s)
        watching = partial(watch, queue, endpoints, kube, kubeconfig, options.namespace, check_every_s=check_every_s)
        if options.lease is None:
            queues.lead()
            started.set()
            missed = await watching()
        else:
            client = await connect()
            election = LeaderElection(client, *options.lease, duration_s=options.lease_duration_s, pod=options.pod)
            async with asyncio.TaskGroup() as tasks:
                electing = tasks.create_task(election.run(queues, started))
                missed = await watching(on_stop=electing.cancel)
                if not electing.cancelling():
                    electing.cancel()
        if missed:
            raise WatchBroken(f"the watch has missed the resource {missed}, so the operator must start again")


def _controllers(
    kube: KubeClient, session: aiohttp.ClientSession, images: ImagePolicy, allowlist: Allowlist, *, interval_s: float
) -> tuple[WorkQueue[Reconciler], Endpoints]:
    """The deployments' work queue and the endpoints', each of which can reach the other."""

    def make_reconciler() -> Reconciler:
        return Reconciler(
            kube,
            session,
            images=images,
            allowlist=allowlist,
            pod_timeout_s=_POD_TIMEOUT_S,
            with_endpoints=endpoints.exchange,
        )

    queue = WorkQueue(interval_s, make_reconciler)
    make_endpoint_reconciler = partial(
        EndpointReconciler,
        kube,
        session,
        image=images.default,
        allowlist=allowlist,
        pod_timeout_s=_POD_TIMEOUT_S,
        wake=queue.wake,
    )
    endpoints = Endpoints(kube, interval_s, make_endpoint_reconciler)
    return queue, endpoints


def _application(registry: CollectorRegistry, queues: WorkQueues, started: asyncio.Event) -> web.Application:
    async def page(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(registry), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    app = web.Application(client_max_size=BODY_LIMIT_BYTES)
    app.router.add_get("/livez", _probe_handler(lambda: queues.alive))
    app.router.add_get("/health", _probe_handler(started.is_set))
    app.router.add_get("/metrics", page)
    return app


def _probe_handler(passes: Callable[[], bool]) -> Handler:
    async def handler(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if passes() else web.Response(status=503, text="not ok\n")

    return handler

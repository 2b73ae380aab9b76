"""The operator's process."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from specfleet_api.resource import KIND
from specfleet_operator.images import Images
from specfleet_operator.kube import ApiError, Kube, load_credentials
from specfleet_operator.loop import Loop
from specfleet_operator.reconcile import Reconciler
from specfleet_operator.watch import watch

log = logging.getLogger(__name__)

_POD_TIMEOUT_S = 2
"""For a scrape and for a `Control` call. Both fit in the default interval."""


async def run(kubeconfig: str | None, images: Images, interval_s: float, host: str, port: int) -> None:
    """Runs until the process is told to end."""
    async with AsyncExitStack() as stack:
        kube = Kube(kubeconfig, await load_credentials(kubeconfig))
        stack.push_async_callback(kube.close)
        # No limit on connections, or pods that hang would keep the others from being scraped.
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        loop = Loop(kube, interval_s, lambda: Reconciler(kube, session, images, _POD_TIMEOUT_S))
        stack.push_async_callback(loop.close)

        started = asyncio.Event()
        app = web.Application()
        app.add_routes([web.get("/livez", _check(lambda: loop.alive)), web.get("/health", _check(started.is_set))])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, port).start()

        await _wait_for_crd(kube)
        started.set()
        log.info("watching every namespace, with a pass every %g s", interval_s)
        await watch(loop, kubeconfig)


def _check(passes: Callable[[], bool]) -> Handler:
    async def handler(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if passes() else web.Response(status=503, text="not ok\n")

    return handler


async def _wait_for_crd(kube: Kube) -> None:
    """kopf looks for the resource only once, and an install starts the operator together with its CRD and role."""
    while True:
        try:
            await kube.list(KIND)
            return
        except ApiError as error:
            log.warning("cannot list %ss yet; is the chart installed? %s", KIND, error)
            await asyncio.sleep(2)

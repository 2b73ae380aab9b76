"""The operator's start, against a stand-in for an API server whose discovery lags. A real one's lags too briefly."""

import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from specfleet_api.kube.credentials import load_credentials
from specfleet_api.resource import GROUP, PLURAL
from specfleet_cli.cluster.ports import free_ports
from specfleet_operator.controller.watch import missed_resource, wait_until_watchable
from specfleet_operator.kube.client import RESOURCES, KubeClient
from specfleet_operator.main import Options, run
from specfleet_operator.render.images import ImagePolicy


class LaggingServer:
    """Serves one resource, and leaves the names in `hidden` out of discovery."""

    def __init__(self):
        self.hidden = set()
        self.lists = asyncio.Queue()

    async def handle(self, request):
        if request.path.endswith(PLURAL):
            self.lists.put_nowait(None)
            return web.json_response({"items": [{"metadata": {"namespace": "team", "name": "chat"}}]})
        groups = [{"name": group} for group, _, _ in RESOURCES.values() if group not in self.hidden]
        resources = [{"name": plural} for _, _, plural in RESOURCES.values() if plural not in self.hidden]
        return web.json_response({"groups": groups, "resources": resources})

    async def outlasts(self, task, lists=3):
        """Whether the task is still running after it has listed the resources so many times."""

        async def count():
            for _ in range(lists):
                await self.lists.get()

        counting = asyncio.create_task(count())
        await asyncio.wait([task, counting], return_when=asyncio.FIRST_COMPLETED)
        counting.cancel()
        return not task.done()


@pytest.fixture
async def api(tmp_path):
    api = LaggingServer()
    app = web.Application()
    app.router.add_get("/{path:.*}", api.handle)
    async with TestServer(app) as server:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        api.kubeconfig = str(tmp_path / "kubeconfig")
        api.kube = KubeClient(api.kubeconfig, await load_credentials(api.kubeconfig))
        yield api
        await api.kube.close()


@pytest.mark.parametrize("hidden", [GROUP, PLURAL, "replicasets"])
async def test_the_start_waits_until_discovery_lists_all_that_is_watched(api, hidden):
    api.hidden = {hidden}
    waiting = asyncio.create_task(wait_until_watchable(api.kube, None, retry_s=0))
    assert await api.outlasts(waiting)
    api.hidden = set()
    await waiting


async def test_a_resource_that_the_watch_never_tells_of_is_noticed(api):
    queue = SimpleNamespace(watched={("team", "chat")})
    checking = asyncio.create_task(missed_resource(api.kube, queue, None, period_s=0))
    assert await api.outlasts(checking)
    queue.watched = set()
    assert await checking == "team/chat"


async def test_an_operator_that_waits_is_alive_and_not_ready_on_both_address_families(api):
    api.hidden = {GROUP}
    (port,) = free_ports(1)
    starting = run(api.kubeconfig, ImagePolicy("engine"), interval_s=5, host="0.0.0.0", port=port, options=Options())
    operator = asyncio.create_task(starting)
    try:
        assert await api.outlasts(operator, lists=1)
        async with aiohttp.ClientSession() as session:
            for host in ("127.0.0.1", "[::1]"):
                for path, status in (("livez", 200), ("health", 503), ("metrics", 200)):
                    async with session.get(f"http://{host}:{port}/{path}") as reply:
                        assert reply.status == status
    finally:
        operator.cancel()
        with suppress(asyncio.CancelledError):
            await operator

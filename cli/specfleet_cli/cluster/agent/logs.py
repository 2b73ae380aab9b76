"""The one part of the kubelet's own API that the agent serves: what `kubectl logs` reads."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web

from specfleet_cli.cluster.agent.container import Container
from specfleet_cli.cluster.agent.pod import PodWorker
from specfleet_cli.cluster.credentials import LOOPBACK
from specfleet_cli.cluster.paths import ClusterPaths


async def serve_logs(layout: ClusterPaths, workers: Mapping[str, PodWorker]) -> int:
    """Starts the server, and returns its port. Only the holder of one of the cluster's certificates gets in."""

    async def logs(request: web.Request) -> web.StreamResponse:
        wanted = tuple(request.match_info[part] for part in ("namespace", "pod", "container"))
        for worker in reversed(list(workers.values())):  # Of two pods with one name, the newer is meant.
            for container in worker.containers:
                if (worker.sandbox.namespace, worker.sandbox.name, container.name) == wanted:
                    return await _send_log(request, container)
        raise web.HTTPNotFound(text="the pod has not started")

    async def refuse(_: web.Request) -> web.StreamResponse:
        raise web.HTTPBadRequest(text="the local cluster has no exec, attach or port-forward; use the pod's own IP")

    app = web.Application()
    app.add_routes([web.get("/containerLogs/{namespace}/{pod}/{container}", logs), web.route("*", "/{_:.*}", refuse)])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=layout.pki / "ca.crt")
    tls.load_cert_chain(layout.pki / "server.crt", layout.pki / "server.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    listener = socket.create_server((LOOPBACK, 0))
    await web.SockSite(runner, listener, ssl_context=tls).start()
    return int(listener.getsockname()[1])


async def _send_log(request: web.Request, container: Container) -> web.StreamResponse:
    """Sends the part of the container's log that belongs to its latest run, or with `previous` to the one before."""
    query = request.query
    offsets = container.log_offsets
    refused = query.keys() - {"follow", "previous", "tailLines", "stream"}
    if refused:
        raise web.HTTPBadRequest(text=f"the local cluster's logs do not support {', '.join(sorted(refused))}")
    # Between restarts, the run that just ended is both the latest and the previous one.
    run = len(offsets) - 1
    if "previous" in query and "waiting" not in container.status["state"]:
        run -= 1
    if run < 0 or not container.log.exists():
        raise web.HTTPBadRequest(text=f"container {container.name} has no such run yet")
    response = web.StreamResponse()
    await response.prepare(request)
    with container.log.open("rb") as file, suppress(ConnectionError):

        def read_rest_of_run() -> bytes:
            return file.read(offsets[run + 1] - file.tell() if run + 1 < len(offsets) else -1)

        file.seek(offsets[run])
        lines = read_rest_of_run().splitlines(keepends=True)
        tail_lines = int(query.get("tailLines", len(lines)))
        await response.write(b"".join(lines[max(0, len(lines) - tail_lines) :]))
        while "follow" in query and container.pid and run + 1 == len(offsets):
            await asyncio.sleep(0.2)
            await response.write(read_rest_of_run())
    return response

"""Stands in for the operator's Service, which the local cluster cannot route: passes a webhook to a ready pod."""

import json
import sys
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

import aiohttp
from aiohttp import web

from specfleet_api.kube.conditions import is_ready
from specfleet_cli.cluster.credentials import LOOPBACK, admin_tls, server_url
from specfleet_cli.cluster.paths import ClusterPaths

_OPERATOR_PORT = 8080
_TIMEOUT = aiohttp.ClientTimeout(total=20)


def main(*, root: str, port: int, namespace: str, selector: str, pod_range: str) -> None:
    """Serves `/alerts` on `port`, for the operator pods that `namespace` and `selector` pick in the cluster `root`."""
    layout = ClusterPaths(Path(root))
    pods_url = f"{server_url(layout)}/api/v1/namespaces/{namespace}/pods"
    tls = admin_tls(layout)

    async def ready_addresses(session: aiohttp.ClientSession) -> list[str]:
        """A pod's status can hold any address, so those outside the cluster's own range are left out."""
        async with session.get(pods_url, params={"labelSelector": selector}, ssl=tls, raise_for_status=True) as reply:
            statuses = [pod["status"] for pod in (await reply.json())["items"]]
        return [
            status["podIP"]
            for status in statuses
            if is_ready(status) and ip_address(status.get("podIP", "0.0.0.0")) in ip_network(pod_range)
        ]

    async def forward(request: web.Request) -> web.Response:
        body = await request.read()
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        with suppress(aiohttp.ClientError, TimeoutError):
            async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
                for address in await ready_addresses(session):
                    url = f"http://{address}:{_OPERATOR_PORT}/alerts"
                    async with session.post(url, data=body, headers=headers, allow_redirects=False) as reply:
                        if reply.status != 503:  # A standby answers 503, and the next pod may be the leader.
                            return web.Response(status=reply.status, body=await reply.read())
        return web.Response(status=503, text="no operator is ready")  # Alertmanager tries again.

    async def ready(request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application(client_max_size=16 * 2**20)
    app.add_routes([web.post("/alerts", forward), web.get("/-/ready", ready)])
    web.run_app(app, host=LOOPBACK, port=port)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

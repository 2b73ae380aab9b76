"""Finds a resource's engines by watching their pods. Any pod can copy labels, so each one's owner chain is checked."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client

from specfleet_api.kube.conditions import is_ready
from specfleet_api.kube.credentials import CredentialsError, load_credentials
from specfleet_api.resource import COMPONENT_LABEL, DEPLOYMENT_LABEL, KIND, ROLE_LABEL, WORKER
from specfleet_api.settings import GRPC_PORT, address
from specfleet_api.util.lines import split_lines
from specfleet_gateway.router.fleet import Member

log = logging.getLogger(__name__)

_WATCH_S = 120
"""Each round reads the credentials again, which rotate."""
_RETRY_S, _TIMEOUT_S = 1, 10

_Json = dict[str, Any]


class Discovery:
    """While the API server is away, the last list stands."""

    def __init__(
        self, kubeconfig: str | None, namespace: str, name: str, on_change: Callable[[Mapping[str, Member]], None]
    ) -> None:
        self._kubeconfig, self._namespace, self._name, self._on_change = kubeconfig, namespace, name, on_change

    async def run(self) -> None:
        while True:
            try:
                async with client.ApiClient(await load_credentials(self._kubeconfig)) as self._client:
                    await self._round()
            except (aiohttp.ClientError, TimeoutError, CredentialsError, ValueError) as error:
                log.warning("cannot watch the engines' pods: %s", str(error) or type(error).__name__)
            await asyncio.sleep(_RETRY_S)

    async def _round(self) -> None:
        pods = f"/api/v1/namespaces/{self._namespace}/pods"
        query = {"labelSelector": f"{DEPLOYMENT_LABEL}={self._name},{COMPONENT_LABEL}=engine,{ROLE_LABEL}!={WORKER}"}
        ours: dict[str, bool] = {}

        async def read(pod: _Json) -> dict[str, Member]:
            owner = _controller(pod)
            if owner.get("kind") == "ReplicaSet" and not ours.get(owner["uid"]):
                ours[owner["uid"]] = await self._is_ours(owner)
            return _member(pod) if ours.get(owner.get("uid", "")) else {}

        listed, members = await self._get(pods, query), dict[str, Member]()
        for pod in listed["items"]:
            members |= await read(pod)
        self._on_change(members)
        query |= {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
        async with self._open(pods, query | {"timeoutSeconds": str(_WATCH_S)}, _WATCH_S + _TIMEOUT_S) as reply:
            async for line in split_lines(reply.content.iter_any()):
                if (event := json.loads(line))["type"] == "ERROR":
                    return
                members.pop(event["object"]["metadata"]["name"], None)
                members |= {} if event["type"] == "DELETED" else await read(event["object"])
                self._on_change(members)

    async def _is_ours(self, replica_set: _Json) -> bool:
        apps = f"/apis/apps/v1/namespaces/{self._namespace}"
        found = await self._get(f"{apps}/replicasets/{replica_set['name']}")
        deployment = await self._get(f"{apps}/deployments/{self._name}")
        if not (found and deployment and found["metadata"]["uid"] == replica_set["uid"]):
            return False
        resource = _controller(deployment)
        made_by_it = _controller(found).get("uid") == deployment["metadata"]["uid"]
        return made_by_it and (resource.get("kind"), resource.get("name")) == (KIND, self._name)

    async def _get(self, path: str, query: Mapping[str, str] | None = None) -> _Json:
        """Empty if it does not exist."""
        async with self._open(path, query or {}, _TIMEOUT_S) as reply:
            return dict(await reply.json()) if reply.ok else {}

    @asynccontextmanager
    async def _open(self, path: str, query: Mapping[str, str], timeout_s: int) -> AsyncIterator[aiohttp.ClientResponse]:
        request = await self._client.param_serialize(
            "GET", path, query_params=[*query.items()], auth_settings=["BearerToken"]
        )
        async with (await self._client.call_api(*request, _request_timeout=timeout_s)).response as reply:
            if not reply.ok and (query or reply.status != HTTPStatus.NOT_FOUND):
                raise ValueError(f"{reply.status} {await reply.text():.300}")
            yield reply


def _controller(manifest: _Json) -> _Json:
    return next((owner for owner in manifest["metadata"].get("ownerReferences", []) if owner.get("controller")), {})


def _member(pod: _Json) -> dict[str, Member]:
    metadata, status = pod["metadata"], pod["status"]
    if not status.get("podIP") or status.get("phase") in ("Succeeded", "Failed"):
        return {}
    member = Member(address(status["podIP"], GRPC_PORT), is_ready(status), "deletionTimestamp" in metadata)
    return {metadata["name"]: member}

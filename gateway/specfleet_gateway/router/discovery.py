"""Finds a resource's engines by watching their pods. Any pod can copy labels, so each one's owner chain is checked."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from kubernetes.aio import client
from kubernetes.aio.watch import Watch

from specfleet_api.kube.conditions import is_ready
from specfleet_api.kube.credentials import CredentialsError, load_credentials
from specfleet_api.kube.labels import (
    ADAPTERS_ANNOTATION,
    CANARY_LABEL,
    CANARY_WEIGHT_ANNOTATION,
    COMPONENT_LABEL,
    DEPLOYMENT_LABEL,
    ROLE_LABEL,
    SERVED_NAME_ANNOTATION,
    WORKER,
)
from specfleet_api.kube.owners import controller_of, is_owner_chain
from specfleet_api.resource import KIND, RuntimeName
from specfleet_api.settings import GRPC_PORT, address
from specfleet_gateway.router.fleet import Endpoint

log = logging.getLogger(__name__)

_WATCH_S = 120
"""How long one watch lasts. The credentials, which rotate, are then read again, and the pods listed again."""
_REQUEST_TIMEOUT_S = 10
"""The limit on any other request, and on how late a watch may end."""
_RETRY_S = 1
"""The pause between two watches."""
_POLL_S = 3
"""How often the Deployment is read while no pod is ready. No event tells of a new model when there is no pod."""
_ENGINE_CONTAINER = "engine"
_FURTHER_SUFFIXES = ("-plain", "-trial", "-canary")
"""These end the names of a resource's further Deployments: pods without the draft, with one on trial, and canaries."""
_TRANSIENT_ERRORS = (
    aiohttp.ClientError,
    TimeoutError,
    CredentialsError,
    ValueError,
    HttpProcessingError,  # An event is longer than the client's buffer. The next list has the pod.
    KeyError,  # `Watch` raises this for an ERROR event that gives no reason.
)

_Manifest = dict[str, Any]


class Discovery:
    """Lists and watches the engine pods of one resource, and calls `on_change` with all of their endpoints.

    It also passes the model in the engines' Deployment, which a new pod would serve, or "" if that is not known, and
    the names of that pod's adapters.

    While the API server is out of reach, the last set of endpoints stands. Objects are read as plain JSON, since the
    client's typed APIs and models would add much to a gateway's memory and start-up time.
    """

    def __init__(
        self,
        kubeconfig: str | None,
        namespace: str,
        name: str,
        on_change: Callable[[Mapping[str, Endpoint], str, Collection[str]], None],
        *,
        port: int = GRPC_PORT,
        retry_s: float = _RETRY_S,
        poll_s: float = _POLL_S,
    ) -> None:
        self._kubeconfig = kubeconfig
        self._name = name
        self._port = port
        self._on_change = on_change
        self._retry_s = retry_s
        self._poll_s = poll_s
        self._endpoints: dict[str, Endpoint] = {}
        self._model = ""
        self._adapters: list[str] = []
        self._pods_path = f"/api/v1/namespaces/{namespace}/pods"
        self._apps_path = f"/apis/apps/v1/namespaces/{namespace}"
        self._selector = f"{DEPLOYMENT_LABEL}={name},{COMPONENT_LABEL}=engine,{ROLE_LABEL}!={WORKER}"
        self._owned_replica_sets: set[str] = set()
        """The uids that have passed the owner check since the last list."""
        # Creating a `Watch` loads the system's certificates, which stalls the event loop, so one serves throughout.
        self._watch = Watch(return_type="object")

    async def run(self) -> None:
        """Runs until it is cancelled."""
        while True:
            try:
                async with client.ApiClient(await load_credentials(self._kubeconfig)) as self._client:
                    await self._list_and_watch()
            except client.ApiException:
                pass  # The watch has ended with an ERROR event, usually 410 Gone. A new list mends that.
            except _TRANSIENT_ERRORS as error:
                log.warning("cannot watch the engines' pods: %s", str(error) or type(error).__name__)
            await asyncio.sleep(self._retry_s)

    async def _list_and_watch(self) -> None:
        self._owned_replica_sets.clear()
        endpoints: dict[str, Endpoint] = {}
        async with await self._get(self._pods_path, {"labelSelector": self._selector}) as response:
            pod_list = await response.json()
        for pod in pod_list["items"]:
            await self._add_if_engine(pod, endpoints)
        await self._read_model()
        self._publish(endpoints)
        poller = asyncio.create_task(self._poll_model())
        try:
            await self._follow(endpoints, version=pod_list["metadata"]["resourceVersion"])
        finally:
            poller.cancel()

    async def _follow(self, endpoints: dict[str, Endpoint], version: str) -> None:
        """Applies the events after `version`, until the watch ends."""
        # With `timeout_seconds`, `Watch` ends with its first connection and does not reconnect.
        async with self._watch.stream(self._open_watch, resource_version=version, timeout_seconds=_WATCH_S) as events:
            async for event in events:
                if isinstance(event, str):  # `Watch` passes on a line that is not JSON, such as one that was cut.
                    raise ValueError("the watch has sent an event that is not JSON")
                pod = event["raw_object"]
                endpoints.pop(pod["metadata"]["name"], None)
                if event["type"] != "DELETED":
                    await self._add_if_engine(pod, endpoints)
                if not _any_ready(endpoints):
                    await self._read_model()
                self._publish(endpoints)

    def _publish(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = dict(endpoints)
        self._on_change(self._endpoints, self._model, self._adapters)

    async def _poll_model(self) -> None:
        while True:
            await asyncio.sleep(self._poll_s)
            if _any_ready(self._endpoints):
                continue
            before = (self._model, self._adapters)
            with contextlib.suppress(*_TRANSIENT_ERRORS):  # The watch meets the same trouble, and logs it.
                await self._read_model()
            if (self._model, self._adapters) != before:
                self._publish(self._endpoints)

    async def _read_model(self) -> None:
        deployment = await self._find_deployment()
        self._model = _model_in(deployment["spec"]["template"]) if deployment else ""
        annotations = deployment["metadata"].get("annotations", {}) if deployment else {}
        self._adapters = annotations.get(ADAPTERS_ANNOTATION, "").split()

    async def _open_watch(self, resource_version: str, timeout_seconds: int, **_: Any) -> aiohttp.ClientResponse:
        """Makes the request for `Watch`, in place of the typed `list_namespaced_pod`."""
        query = {
            "labelSelector": self._selector,
            "watch": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": str(timeout_seconds),
        }
        return await self._get(self._pods_path, query, timeout_s=timeout_seconds + _REQUEST_TIMEOUT_S)

    async def _add_if_engine(self, pod: _Manifest, endpoints: dict[str, Endpoint]) -> None:
        """Adds the pod's endpoint if the resource owns the pod, and it has an address and has not ended."""
        metadata = pod["metadata"]
        status = pod["status"]
        if await self._is_owned(pod) and status.get("podIP") and status.get("phase") not in ("Succeeded", "Failed"):
            endpoints[metadata["name"]] = Endpoint(
                address(status["podIP"], self._port),
                ready=is_ready(status),
                terminating="deletionTimestamp" in metadata,
                model=_model_in(pod),
                canary_weight=_canary_weight(metadata),
            )

    async def _is_owned(self, pod: _Manifest) -> bool:
        """Checks the chain from the pod through its ReplicaSet and the Deployment to the resource."""
        owner = controller_of(pod)
        if owner.get("uid") in self._owned_replica_sets:
            return True
        if owner.get("kind") != "ReplicaSet":
            return False
        replica_set = await self._find(f"{self._apps_path}/replicasets/{owner['name']}")
        if not replica_set:
            return False
        deployment_name = controller_of(replica_set).get("name")
        suffix = next((each for each in _FURTHER_SUFFIXES if deployment_name == self._name + each), "")
        deployment = await self._find_deployment(suffix)
        if not (deployment and is_owner_chain(pod, replica_set, deployment)):
            return False
        self._owned_replica_sets.add(owner["uid"])
        return True

    async def _find_deployment(self, suffix: str = "") -> _Manifest | None:
        """Returns the engines' Deployment, if there is one and the resource owns it."""
        deployment = await self._find(f"{self._apps_path}/deployments/{self._name}{suffix}")
        resource = controller_of(deployment) if deployment else {}
        return deployment if resource.get("kind") == KIND and resource.get("name") == self._name else None

    async def _find(self, path: str) -> _Manifest | None:
        async with await self._get(path, {}, missing_ok=True) as response:
            return dict(await response.json()) if response.ok else None

    async def _get(
        self, path: str, query: Mapping[str, str], timeout_s: int = _REQUEST_TIMEOUT_S, missing_ok: bool = False
    ) -> aiohttp.ClientResponse:
        """Returns the response with its body unread. Raises `ValueError` if its status is an error."""
        request = await self._client.param_serialize(
            "GET", path, query_params=[*query.items()], auth_settings=["BearerToken"]
        )
        result = await self._client.call_api(*request, _request_timeout=timeout_s)
        response: aiohttp.ClientResponse = result.response
        if response.ok or (missing_ok and response.status == HTTPStatus.NOT_FOUND):
            return response
        async with response:
            raise ValueError(f"{response.status} {await response.text():.300}")


def _any_ready(endpoints: Mapping[str, Endpoint]) -> bool:
    return any(each.ready and each.is_stable and not each.terminating for each in endpoints.values())


def _canary_weight(metadata: _Manifest) -> float | None:
    """Returns None unless the pod is a canary. An annotation that is no percentage counts as 0."""
    if metadata.get("labels", {}).get(CANARY_LABEL) != "true":
        return None
    try:
        weight = float(metadata.get("annotations", {}).get(CANARY_WEIGHT_ANNOTATION, 0))
    except ValueError:
        return 0
    return weight if 0 <= weight <= 100 else 0


def _model_in(pod: _Manifest) -> str:
    """Returns the name under which a pod, or a pod template, serves its model.

    Unless an annotation gives it, it is vLLM's first argument, and the bundled engine's last. There `$$` is `$`.
    """
    served_name: str = pod.get("metadata", {}).get("annotations", {}).get(SERVED_NAME_ANNOTATION, "")
    if served_name:
        return served_name
    runs_vllm = RuntimeName.of_pod(pod.get("metadata", {}).get("labels", {})) is RuntimeName.VLLM
    for container in pod["spec"]["containers"]:
        args: list[str] = container.get("args", [])
        if container["name"] == _ENGINE_CONTAINER and args and (runs_vllm or args[-2:-1] == ["--"]):
            return args[0 if runs_vllm else -1].replace("$$", "$")
    return ""

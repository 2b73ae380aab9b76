"""A client of the Kubernetes API that takes and returns plain dictionaries."""

import asyncio
import json
import time
from collections.abc import Sequence
from http import HTTPStatus

import aiohttp
from kubernetes.aio import client

from specfleet_api.endpoint_resource import ENDPOINT_KIND, ENDPOINT_PLURAL, EndpointStatus
from specfleet_api.kube.credentials import load_credentials
from specfleet_api.resource import GROUP, KIND, PLURAL, VERSION, Metadata
from specfleet_api.status import Status
from specfleet_operator import metrics
from specfleet_operator.kube.manifests import Manifest

MANAGER = "specfleet-operator"
"""The field manager of every write."""
CREDENTIALS_TTL_S = 60
"""Tokens rotate on disk, so they are read again this often."""

RESOURCES = {
    KIND: (GROUP, VERSION, PLURAL),
    ENDPOINT_KIND: (GROUP, VERSION, ENDPOINT_PLURAL),
    "Deployment": ("apps", "v1", "deployments"),
    "StatefulSet": ("apps", "v1", "statefulsets"),
    "ReplicaSet": ("apps", "v1", "replicasets"),
    "PodDisruptionBudget": ("policy", "v1", "poddisruptionbudgets"),
    "Job": ("batch", "v1", "jobs"),
    "PersistentVolumeClaim": ("", "v1", "persistentvolumeclaims"),
    "Lease": ("coordination.k8s.io", "v1", "leases"),
    **{kind: ("", "v1", f"{kind.lower()}s") for kind in ("Pod", "Service", "ConfigMap", "Secret", "Event")},
    "Namespace": ("", "v1", "namespaces"),
    "ServiceAccount": ("", "v1", "serviceaccounts"),
    **{kind: ("rbac.authorization.k8s.io", "v1", f"{kind.lower()}s") for kind in ("Role", "RoleBinding")},
}
"""The group, version and plural of each kind that the operator uses."""
_TIMEOUT_S = 10
_IN_FLIGHT = 16
"""More requests than this wait their turn here, where no timeout runs, and not in the API server."""
_PASS_FIELDS = {
    KIND: [field.alias for name, field in Status.model_fields.items() if name != "alerts"],
    ENDPOINT_KIND: [field.alias for field in EndpointStatus.model_fields.values()],
}
"""The fields of each kind's status that a pass writes. The alert receiver writes `alerts`."""


class ApiError(Exception):
    """The API server refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def lasting(self) -> bool:
        """Whether the same request would be refused again."""
        return self.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class KubeClient:
    """Sends requests to the API server, and raises `ApiError` for any that fails."""

    def __init__(self, kubeconfig: str | None, configuration: client.Configuration) -> None:
        self._kubeconfig = kubeconfig
        self._client = client.ApiClient(configuration)
        self._loaded_at = time.monotonic()
        self._slots = asyncio.Semaphore(_IN_FLIGHT)

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        """Returns None if the object does not exist."""
        try:
            return await self._request("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def list(self, kind: str, namespace: str | None = None, labels: str = "") -> list[Manifest]:
        return [*(await self._request("GET", _path(kind, namespace), {"labelSelector": labels}))["items"]]

    async def list_names(self, kind: str, namespace: str | None) -> set[tuple[str, str]]:
        """Each object's namespace and name."""
        return {(metadata["namespace"], metadata["name"]) for metadata in await self.list_metadata(kind, namespace)}

    async def list_metadata(self, kind: str, namespace: str | None) -> Sequence[Manifest]:
        """Each object's metadata. Nothing else is sent, and it comes from the API server's cache."""
        accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
        listing = await self._request("GET", _path(kind, namespace), {"resourceVersion": "0"}, accept=accept)
        return [item["metadata"] for item in listing["items"] or ()]

    async def is_discoverable(self, kind: str) -> bool:
        """Whether discovery lists the kind. A new CRD is served some time before that."""
        group, version, plural = RESOURCES[kind]
        if group and group not in (each["name"] for each in (await self._request("GET", "/apis"))["groups"]):
            return False
        listing = await self._request("GET", f"/apis/{group}/{version}" if group else f"/api/{version}")
        return any(each["name"] == plural for each in listing.get("resources") or ())

    async def create(self, manifest: Manifest) -> Manifest:
        metrics.WRITES.labels(manifest["kind"]).inc()
        return await self._request("POST", _path(manifest["kind"], manifest["metadata"]["namespace"]), body=manifest)

    async def apply(self, manifest: Manifest, force: bool) -> Manifest:
        """Server-side apply. With `force`, it takes over the fields that another manager has set."""
        metrics.WRITES.labels(manifest["kind"]).inc()
        query = {"fieldManager": MANAGER, "force": str(force).lower()}
        return await self._request(
            "PATCH", _path_of(manifest), query, body=manifest, content_type="application/apply-patch+yaml"
        )

    async def merge(self, manifest: Manifest) -> Manifest:
        """A JSON merge patch, which replaces lists whole."""
        metrics.WRITES.labels(manifest["kind"]).inc()
        query = {"fieldManager": MANAGER}
        return await self._request(
            "PATCH", _path_of(manifest), query, body=manifest, content_type="application/merge-patch+json"
        )

    async def delete(self, manifest: Manifest, *, pods_first: bool = False) -> None:
        """Deletes this very object, and not a later one of its name. With `pods_first`, it stays until they go."""
        metrics.WRITES.labels(manifest["kind"]).inc()
        options: Manifest = {"preconditions": {"uid": manifest["metadata"]["uid"]}}
        if pods_first:
            options["propagationPolicy"] = "Foreground"
        await self._request("DELETE", _path_of(manifest), body=options)

    async def set_status(self, kind: str, resource: Metadata, status: Manifest) -> Manifest:
        """Replaces every field but `alerts`, so that a pass cannot undo an alert that arrived meanwhile."""
        # Guarded by uid and not by resourceVersion: an edit of the spec must not lose a decision already carried out.
        guard = {"op": "test", "path": "/metadata/uid", "value": resource.uid}
        # The server drops a field that is null.
        fields = [
            {"op": "add", "path": f"/status/{each}", "value": status.get(str(each))} for each in _PASS_FIELDS[kind]
        ]
        path = _path(kind, resource.namespace, resource.name)
        return await self._patch_status(kind, path, [guard, *fields], "application/json-patch+json")

    async def set_alerts(self, resource: Manifest, alerts: Sequence[Manifest]) -> None:
        """Fails with a conflict if the resource has changed since it was read."""
        metadata = resource["metadata"]
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": {"alerts": alerts or None}}
        path = _path(KIND, metadata["namespace"], metadata["name"])
        await self._patch_status(KIND, path, patch, "application/merge-patch+json")

    async def _patch_status(self, kind: str, path: str, patch: object, content_type: str) -> Manifest:
        metrics.WRITES.labels(kind).inc()
        query = {"fieldManager": MANAGER}
        return await self._request("PATCH", f"{path}/status", query, body=patch, content_type=content_type)

    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: object = None,
        content_type: str = "application/json",
        accept: str = "application/json",
    ) -> Manifest:
        if time.monotonic() - self._loaded_at > CREDENTIALS_TTL_S:
            self._loaded_at = time.monotonic()
            self._client.configuration.api_key = (await load_credentials(self._kubeconfig)).api_key
        request = await self._client.param_serialize(
            method,
            path,
            query_params=[*(query or {}).items()],
            header_params={"Accept": accept, "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            async with self._slots:
                response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_S)
                data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(None, f"cannot reach the API server: {str(error) or type(error).__name__}") from error
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._loaded_at -= CREDENTIALS_TTL_S  # the next request reads the token again
        try:
            reply: Manifest = json.loads(data)
        except ValueError:
            raise ApiError(response.status, f"{method} {path}: {response.status} {response.reason}") from None
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(response.status, reply.get("message", response.reason))
        return reply


def _path(kind: str, namespace: str | None, name: str | None = None) -> str:
    group, version, plural = RESOURCES[kind]
    root = f"/apis/{group}" if group else "/api"
    scope = f"namespaces/{namespace}" if namespace else None
    return "/".join(filter(None, [root, version, scope, plural, name]))


def _path_of(manifest: Manifest) -> str:
    return _path(manifest["kind"], manifest["metadata"]["namespace"], manifest["metadata"]["name"])

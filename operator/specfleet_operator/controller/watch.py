"""Watches the cluster with kopf and wakes the work queue. No handler writes anything, so kopf adds no finalizer."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from specfleet_api.kube.credentials import CredentialsError, load_credentials
from specfleet_api.kube.labels import DEPLOYMENT_LABEL
from specfleet_api.resource import KIND
from specfleet_operator.controller.endpoints import Endpoints
from specfleet_operator.controller.work_queue import WorkQueue
from specfleet_operator.kube.client import CREDENTIALS_TTL_S, RESOURCES, ApiError, KubeClient

log = logging.getLogger(__name__)

_CHILDREN = ("Deployment", "ReplicaSet", "Pod", "Service", "ConfigMap", "PodDisruptionBudget", "Job")


class WatchBroken(Exception):
    """The watch has missed a resource. kopf cannot start one again, so the process must."""


async def wait_until_watchable(kube: KubeClient, namespace: str | None, *, retry_s: float = 2) -> None:
    """Waits until the resource can be listed, and discovery has every kind that is watched.

    kopf looks for them only once, and an install starts the operator together with its CRD and role.
    """
    while True:
        try:
            await kube.list_names(KIND, namespace)
            missing = [kind for kind in (KIND, *_CHILDREN) if not await kube.is_discoverable(kind)]
        except ApiError as error:
            log.warning("cannot list %ss yet; is the chart installed? %s", KIND, error)
        else:
            if not missing:
                return
            log.warning("the API server's discovery does not list %s yet", ", ".join(missing))
        await asyncio.sleep(retry_s)


async def missed_resource(kube: KubeClient, queue: WorkQueue[Any], namespace: str | None, period_s: float) -> str:
    """Returns NAMESPACE/NAME once a resource has existed for a whole period and the watch has not told of it.

    That happens if kopf asked another API server, whose discovery lagged, or if the CRD was deleted and made again.
    """
    suspects: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(period_s)
        try:
            unknown = await kube.list_names(KIND, namespace) - queue.watched
        except (ApiError, CredentialsError):
            unknown = set()
        if unknown & suspects:
            return "/".join(min(unknown & suspects))
        suspects = unknown


async def watch(
    queue: WorkQueue[Any],
    endpoints: Endpoints,
    kube: KubeClient,
    kubeconfig: str | None,
    namespace: str | None,
    *,
    check_every_s: float,
    on_stop: Callable[[], object] = lambda: None,
) -> str | None:
    """Watches one namespace, or all, until the process is told to end. Returns early with a resource that it missed."""
    registry = kopf.OperatorRegistry()
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to watch namespaces and CRDs
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = [1, 1, 2, 3, *[5] * 120]
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        found = await load_credentials(kubeconfig)
        scheme, _space, token = found.api_key.get("BearerToken", "").partition(" ")
        return kopf.ConnectionInfo(
            server=found.host,
            ca_path=found.ssl_ca_cert,
            insecure=not found.verify_ssl,
            scheme=scheme or None,
            token=token or None,
            certificate_path=found.cert_file,
            private_key_path=found.key_file,
            expiration=datetime.now(UTC) + timedelta(seconds=10 * CREDENTIALS_TTL_S),
        )

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        """Gives up the lead at once. kopf goes on to wait 5 s for any task left, and a successor must not."""
        await asyncio.gather(queue.close(), endpoints.queue.close())
        on_stop()

    async def resource_event(event: kopf.RawEvent, meta: kopf.Meta, **_: Any) -> None:
        generation = None if event["type"] == "DELETED" else meta["generation"]
        queue.resource_changed(meta["namespace"], meta["name"], generation, meta["resourceVersion"])
        endpoints.deployment_changed(dict(event["object"]), deleted=generation is None)

    async def child_event(event: kopf.RawEvent, meta: kopf.Meta, **_: Any) -> None:
        queue.child_changed(meta["namespace"], meta.labels.get(DEPLOYMENT_LABEL, ""), dict(event["object"]))

    kopf.on.event(*RESOURCES[KIND], registry=registry)(resource_event)
    for kind in _CHILDREN:
        kopf.on.event(*RESOURCES[kind], registry=registry)(child_event)
        settings.watching.label_selectors[RESOURCES[kind]] = DEPLOYMENT_LABEL

    namespaces = [namespace] if namespace else []
    broken = asyncio.Event()
    checking = asyncio.create_task(missed_resource(kube, queue, namespace, check_every_s))
    polling = asyncio.create_task(endpoints.poll(namespace))
    checking.add_done_callback(lambda _: broken.set())
    try:
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not namespace,
            namespaces=namespaces,
            stop_flag=broken,
        )
        return checking.result() if checking.done() and not checking.cancelled() else None
    finally:
        checking.cancel()
        polling.cancel()

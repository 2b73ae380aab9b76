"""Watches the cluster with kopf and wakes the work queue. No handler writes anything, so kopf adds no finalizer."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from specfleet_api.kube.credentials import load_credentials
from specfleet_api.resource import DEPLOYMENT_LABEL, KIND
from specfleet_operator.controller.work_queue import WorkQueue
from specfleet_operator.kube.client import CREDENTIALS_TTL_S, RESOURCES

_CHILDREN = ("Deployment", "ReplicaSet", "Pod", "Service", "ConfigMap", "PodDisruptionBudget")


async def watch(
    queue: WorkQueue, kubeconfig: str | None, namespace: str | None = None, on_stop: Callable[[], object] = lambda: None
) -> None:
    """Watches one namespace, or all. Returns when the process is told to end."""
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
        await queue.close()
        on_stop()

    async def resource_event(event: kopf.RawEvent, meta: kopf.Meta, **_: Any) -> None:
        generation = None if event["type"] == "DELETED" else meta["generation"]
        queue.resource_changed(meta["namespace"], meta["name"], generation, meta["resourceVersion"])

    async def child_event(meta: kopf.Meta, **_: Any) -> None:
        queue.child_changed(meta["namespace"], meta.labels.get(DEPLOYMENT_LABEL, ""))

    kopf.on.event(*RESOURCES[KIND], registry=registry)(resource_event)
    for kind in _CHILDREN:
        kopf.on.event(*RESOURCES[kind], registry=registry)(child_event)
        settings.watching.label_selectors[RESOURCES[kind]] = DEPLOYMENT_LABEL

    namespaces = [namespace] if namespace else []
    await kopf.operator(
        registry=registry, settings=settings, standalone=True, clusterwide=not namespace, namespaces=namespaces
    )

"""Elects one operator among several, by a Lease."""

import asyncio
import logging
import socket
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from specfleet_api.kube.credentials import CredentialsError
from specfleet_api.resource import GROUP
from specfleet_operator.controller.work_queue import WorkQueues
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.manifests import Manifest

log = logging.getLogger(__name__)

_LEADING_LABEL = f"{GROUP}/leader"
"""The operator's Service selects by it. Readiness cannot do that job: a rollout would wait for a standby for ever."""
_RENEW_DEADLINE_SHARE = 2 / 3
"""A leader that could not renew stops after this share of the Lease's duration, well before another may start."""
_TRIES_PER_DURATION = 8
"""How often the Lease is read or renewed within its duration."""
_LONGEST_PAUSE_S = 2
"""The most time between two tries, so that a released Lease is taken soon, however long its duration."""
_RELEASE_TIMEOUT_S = 3
"""How long a stopping operator tries to give the Lease up."""


class LeaderElection:
    """Takes the Lease when it is free, and renews it while this operator leads.

    Clocks need not agree: a Lease has lapsed when it has stayed the same, by our clock, for its duration.
    """

    def __init__(self, kube: KubeClient, namespace: str, name: str, *, duration_s: int, pod: str | None = None) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._duration_s = duration_s
        self._pause_s = min(duration_s / _TRIES_PER_DURATION, _LONGEST_PAUSE_S)
        self._pod = pod
        # A pod runs one operator at a time, so a restarted one takes its own Lease back without waiting.
        self._identity = pod or f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._seen: Manifest | None = None
        self._seen_at = 0.0
        self._labelled: bool | None = None

    async def run(self, queue: WorkQueues, decided: asyncio.Event) -> None:
        """Runs the queue while we hold the Lease, until cancelled. Sets `decided` once we lead or stand by."""
        try:
            while True:
                asked_at = time.monotonic()
                claimed = await self._claim()
                if claimed is not None:
                    decided.set()
                if claimed:
                    await self._lead(queue, asked_at)
                await self._label(False)
                await asyncio.sleep(self._pause_s)
        finally:
            await queue.close()
            with suppress(ApiError, CredentialsError, TimeoutError):
                async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                    await self._release()

    async def _lead(self, queue: WorkQueues, asked_at: float) -> None:
        """Runs the queue until the Lease is lost, or has not been renewed in time."""
        log.info("leading, as %s", self._identity)
        renew_deadline_s = self._duration_s * _RENEW_DEADLINE_SHARE
        queue.lead()
        with suppress(TimeoutError):
            async with asyncio.timeout(asked_at + renew_deadline_s - time.monotonic()) as deadline:
                while True:
                    await self._label(True)
                    await asyncio.sleep(self._pause_s)
                    asked_at = asyncio.get_running_loop().time()
                    renewed = await self._claim()
                    if renewed:
                        deadline.reschedule(asked_at + renew_deadline_s)
                    elif renewed is False:
                        break
        await queue.close()
        log.warning("no longer leading: the Lease %s/%s could not be renewed", self._namespace, self._name)

    async def _claim(self) -> bool | None:
        """Takes or renews the Lease. False if another holds it, and None if that is unknown."""
        try:
            lease = await self._kube.get("Lease", self._namespace, self._name)
            if lease is not None and lease.get("spec", {}) != self._seen:
                self._seen = lease.get("spec", {})
                self._seen_at = time.monotonic()
            # A holder whose Lease was deleted has not heard of it yet, so the last one seen still counts.
            spec = self._seen or {}
            holder = spec.get("holderIdentity")
            lapsed = time.monotonic() - self._seen_at > spec.get("leaseDurationSeconds", self._duration_s)
            if holder and holder != self._identity and not lapsed:
                return False
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            ours = {"holderIdentity": self._identity, "leaseDurationSeconds": self._duration_s, "renewTime": now}
            if holder != self._identity:
                ours |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
            await self._write(lease, ours)
        except (ApiError, CredentialsError) as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                log.warning("the Lease %s/%s: %s", self._namespace, self._name, error)
            return None
        return True

    async def _write(self, lease: Manifest | None, spec: Manifest) -> None:
        """Fails with a conflict if the Lease is no longer as it was read."""
        version = {"resourceVersion": lease["metadata"]["resourceVersion"]} if lease else {}
        metadata = {"namespace": self._namespace, "name": self._name} | version
        manifest = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}
        await (self._kube.merge if lease else self._kube.create)(manifest)

    async def _release(self) -> None:
        lease = await self._kube.get("Lease", self._namespace, self._name)
        if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
            await self._write(lease, {"holderIdentity": None})
        await self._label(False)

    async def _label(self, leading: bool) -> None:
        if self._pod is None or self._labelled == leading:
            return
        metadata = {"namespace": self._namespace, "name": self._pod, "labels": {_LEADING_LABEL: str(leading).lower()}}
        self._labelled = None
        try:
            await self._kube.merge({"kind": "Pod", "metadata": metadata})
            self._labelled = leading
        except (ApiError, CredentialsError) as error:
            log.warning("cannot label the pod %s: %s", self._pod, error)

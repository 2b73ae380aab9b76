"""Caches one resource, to spare the API server reads and status writes that are not needed."""

import time
from collections import deque
from typing import Generic, TypeVar, cast

from pydantic import ValidationError

from specfleet_api.endpoint_resource import SpeculativeEndpoint
from specfleet_api.fields import Model
from specfleet_api.kube.salvage import Damage, salvage
from specfleet_api.resource import Metadata, SpeculativeDeployment
from specfleet_api.status import BaseStatus, Status
from specfleet_operator.causes import Stall
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.kube.kinds import Kind, Readable
from specfleet_operator.kube.manifests import Manifest

_KEPT_VERSIONS = 8
"""How many of our own reads and writes the watch may lag behind before its version is taken for somebody else's."""


class UnreadableResource(Model):
    """A resource whose spec this operator cannot read, as when the CRD is of another release."""

    metadata: Metadata
    status: BaseStatus
    problem: str

    def stall(self) -> Stall:
        remedy = "correct it, or install the operator of the same release as the CRD"
        return Stall("SpecUnreadable", f"{self.problem}; {remedy}")


Resource = SpeculativeDeployment | SpeculativeEndpoint | UnreadableResource
_Resource = TypeVar("_Resource", bound=Resource)


class ResourceCache(Generic[Readable]):
    """Reads one resource again only when somebody else has changed it, and writes its status.

    A status that differs from the stored one only in its measurements is held in memory for up to `write_gap_s`.
    """

    def __init__(self, kube: KubeClient, kind: Kind[Readable]) -> None:
        self.kind = kind
        self.current: Readable | UnreadableResource | None = None
        """The resource with its newest status, whose measurements may not be stored yet."""
        self.damage: list[Damage] = []
        """The values in the stored status that are invalid, and have been left out of `current`."""
        self.max_age_s = 0.0
        """How long the cached copy is trusted. It bounds the harm of a watch that is broken."""
        self.write_gap_s = 0.0
        """How long a status that differs only in its measurements may wait to be stored."""
        self._kube = kube
        self._stored: BaseStatus | None = None
        self._versions: deque[str] = deque(maxlen=_KEPT_VERSIONS)
        """The resourceVersions of our last reads and writes. Any other that the watch gives is somebody else's."""
        self._read_at = float("-inf")
        self._written_at = float("-inf")

    def invalidate(self) -> None:
        self._versions = deque(maxlen=_KEPT_VERSIONS)

    async def read(
        self, namespace: str, name: str, watched_version: str | None
    ) -> Readable | UnreadableResource | None:
        """Returns the resource, or None if it is gone.

        The watch's copy may be older than our last write, so only its version is used, to learn of others' changes.
        """
        if watched_version in self._versions and time.monotonic() - self._read_at < self.max_age_s:
            return self.current
        versions = self._versions  # an invalidation during the request must outlast it
        manifest = await self._kube.get(self.kind.name, namespace, name)
        if manifest is None:
            return None
        held = self.current
        stored = self._stored
        found = self._remember(manifest, versions)
        # If nobody else has written the status, the measurements that wait to be stored are still the newest.
        if held and held.metadata.uid == found.metadata.uid and self._stored == stored:
            self.current = _with_status(found, held.status)
        return self.current

    async def write(self, resource: Readable | UnreadableResource, status: BaseStatus) -> None:
        stored = self._stored or _without_alerts(resource.status)
        new = _without_alerts(status)
        urgent_fields = self.kind.urgent_fields
        waits = time.monotonic() - self._written_at < self.write_gap_s and urgent_fields(new) == urgent_fields(stored)
        if (waits or new == stored) and not self.damage:
            self.current = _with_status(resource, status)
            return
        versions = self._versions
        manifest = await self._kube.set_status(self.kind.name, resource.metadata, new.to_manifest())
        self._remember(manifest, versions)
        self._written_at = time.monotonic()

    def _remember(self, manifest: Manifest, versions: deque[str]) -> Readable | UnreadableResource:
        status, self.damage = salvage(self.kind.status_model, manifest.get("status") or {})
        self.current = _parse(self.kind, manifest, status)
        self._stored = _without_alerts(self.current.status)
        self._read_at = time.monotonic()
        versions.append(self.current.metadata.resource_version)
        return self.current


def _parse(kind: Kind[Readable], manifest: Manifest, status: BaseStatus) -> Readable | UnreadableResource:
    try:
        return cast(Readable, kind.model.model_validate(manifest | {"status": status}))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        return UnreadableResource(
            metadata=Metadata.model_validate(manifest["metadata"]), status=status, problem=problem
        )


def _without_alerts(status: BaseStatus) -> BaseStatus:
    """The part that a pass writes."""
    has_alerts = isinstance(status, Status) and status.alerts is not None
    return status.model_copy(update={"alerts": None}) if has_alerts else status


def _with_status(resource: _Resource, status: BaseStatus) -> _Resource:
    if isinstance(resource.status, Status):
        status = status.model_copy(update={"alerts": resource.status.alerts})
    return cast(_Resource, resource.model_copy(update={"status": status}))

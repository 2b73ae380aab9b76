"""One resource as it is stored, read again only when somebody else has changed it."""

import time
from collections import deque

from specfleet_api.resource import KIND, SpeculativeDeployment, Status
from specfleet_operator.kube.client import Kube
from specfleet_operator.observe.snapshot import Manifest


class Record:
    def __init__(self, kube: Kube) -> None:
        self.current: SpeculativeDeployment | None = None
        """With the newest status, of which the measurements may not be stored yet."""
        self.max_age_s = 0.0
        """Bounds the harm of a watch that is broken."""
        self.write_gap_s = 0.0
        """How long a status that differs only in its measurements may wait to be stored."""
        self._kube = kube
        self._stored: Status | None = None
        self._versions: deque[str] = deque(maxlen=8)
        """Our last reads and writes. A watch's copy may be older than those, so it serves only to tell of others."""
        self._read_at = self._written_at = float("-inf")

    def invalidate(self) -> None:
        self._versions = deque(maxlen=8)

    async def read(self, namespace: str, name: str, watched_version: str | None) -> SpeculativeDeployment | None:
        if watched_version in self._versions and time.monotonic() - self._read_at < self.max_age_s:
            return self.current
        versions = self._versions  # an invalidation during the request must outlast it
        manifest = await self._kube.get(KIND, namespace, name)
        if manifest is None:
            return None
        held, stored = self.current, self._stored
        found = self._adopt(manifest, versions)
        if held and held.metadata.uid == found.metadata.uid and self._stored == stored:
            self.current = _with_status(found, held.status)
        return self.current

    async def write(self, deployment: SpeculativeDeployment, status: Status) -> None:
        stored, new = self._stored or _own(deployment.status), _own(status)
        waits = time.monotonic() - self._written_at < self.write_gap_s and _essence(new) == _essence(stored)
        if waits or new == stored:
            self.current = _with_status(deployment, status)
            return
        metadata, versions = deployment.metadata, self._versions
        manifest = await self._kube.set_status(metadata.namespace, metadata.name, metadata.uid, new.to_manifest())
        self._adopt(manifest, versions)
        self._written_at = time.monotonic()

    def _adopt(self, manifest: Manifest, versions: deque[str]) -> SpeculativeDeployment:
        self.current = SpeculativeDeployment.model_validate(manifest)
        self._stored, self._read_at = _own(self.current.status), time.monotonic()
        versions.append(self.current.metadata.resource_version)
        return self.current


def _own(status: Status) -> Status:
    """The part that a pass writes."""
    return status.model_copy(update={"alerts": None}) if status.alerts is not None else status


def _with_status(deployment: SpeculativeDeployment, status: Status) -> SpeculativeDeployment:
    return deployment.model_copy(update={"status": status.model_copy(update={"alerts": deployment.status.alerts})})


def _essence(status: Status) -> object:
    """What must be stored at once. The rest is measurements and timers, whose loss only delays a decision."""
    return (
        status.observed_generation,
        [(condition.type, condition.status, condition.reason) for condition in status.conditions],
        (status.replicas, status.ready_replicas, status.url, status.image),
        status.speculation and status.speculation.k,
        status.decisions,
    )

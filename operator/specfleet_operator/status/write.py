"""Writes a resource's status, an Event for each decision in it, and a Warning while it is Degraded."""

import logging
import time
from collections import Counter
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Generic

from specfleet_api.resource import GROUP, KIND, VERSION, Metadata, SpeculativeDeployment
from specfleet_api.status import BaseStatus, Status
from specfleet_operator.alerts.store import store_alerts
from specfleet_operator.kube.client import MANAGER, ApiError, KubeClient
from specfleet_operator.kube.kinds import Readable
from specfleet_operator.kube.manifests import Manifest, digest
from specfleet_operator.kube.resource_cache import ResourceCache, UnreadableResource

log = logging.getLogger(__name__)

_WARNINGS = {
    "FallBack",
    "IgnoreReplicas",
    "MakeRoom",
    "ResetState",
    "Restore",
    "RevertDraft",
    "RollBack",
    "TrainFailed",
}
"""The actions whose Event has the type Warning."""
_EVENT_WITHIN_S = 600
"""Older decisions get no Event. It is well inside an Event's life, or a restart would bring expired ones back."""
_WARN_EVERY_S = 1800
"""A lasting Warning is repeated this often, since the API server drops an Event after an hour."""


class ConditionWriter(Generic[Readable]):
    """Stores the status of one resource of any kind, and creates its Warnings."""

    def __init__(self, kube: KubeClient, cache: ResourceCache[Readable]) -> None:
        self._kube = kube
        self._cache = cache
        self._last_warning = ""

    async def write(self, resource: Readable | UnreadableResource, status: BaseStatus) -> None:
        await self._cache.write(resource, status)
        await self.warn(resource.metadata, status)

    async def warn(self, metadata: Metadata, status: BaseStatus) -> None:
        """Creates the Warning of the condition Degraded, if one is due. A stall gets another."""
        holding = {condition.type: condition for condition in status.conditions if condition.status == "True"}
        degraded = holding.get("Degraded")
        if degraded is None:
            return
        now = time.time()
        since = degraded.last_transition_time.timestamp()
        stalled = "Stalled" in holding
        identity = [metadata.generation, degraded.reason, stalled, since, (now - since) // _WARN_EVERY_S]
        event = _event(
            self._cache.kind.name,
            metadata,
            identity,
            warning=True,
            reason=degraded.reason,
            message=f"Stalled: {degraded.message}" if stalled else degraded.message,
            at=datetime.fromtimestamp(int(now), UTC).isoformat(),
        )
        if event["metadata"]["name"] != self._last_warning:
            await self._create(event)
            self._last_warning = event["metadata"]["name"]

    async def _create(self, event: Manifest) -> bool:
        """Returns whether the Event is new. One that is refused, as for a quota, is only logged."""
        subject = "{namespace}/{name}".format_map(event["involvedObject"])
        try:
            await self._kube.create(event)
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT:
                return False
            if not error.lasting:
                raise
            log.warning("%s: cannot create an Event: %s", subject, error)
        log.info("%s: %s", subject, event["message"])
        return True


class StatusWriter(ConditionWriter[SpeculativeDeployment]):
    """Also creates the Events of a deployment's decisions, and drops its expired alerts."""

    def __init__(self, kube: KubeClient, cache: ResourceCache[SpeculativeDeployment]) -> None:
        super().__init__(kube, cache)
        self.decision_counts: Counter[str] = Counter()
        """The Events of decisions that this process has created, by action."""
        self._created_events: set[str] = set()
        self._events_complete_for: object = None
        """The resource's uid and decisions when every Event was last known to exist."""

    async def write(self, resource: SpeculativeDeployment | UnreadableResource, status: BaseStatus) -> None:
        assert isinstance(status, Status) and isinstance(resource.status, Status)
        metadata = resource.metadata
        now = time.time()
        expired = any(alert.expires_at.timestamp() <= now for alert in resource.status.alerts or ())
        if expired or any(damage.path[0] == "alerts" for damage in self._cache.damage):
            await store_alerts(self._kube, metadata.namespace, metadata.name)
        await self._cache.write(resource, status)
        if self._events_complete_for != (metadata.uid, status.decisions):
            await self._record_decisions(metadata, status, now)
            self._events_complete_for = (metadata.uid, status.decisions)
        await self.warn(metadata, status)

    async def _record_decisions(self, metadata: Metadata, status: Status, now: float) -> None:
        # Events come from the stored decisions and are named after them, so a crash neither loses nor repeats one.
        recent = [record for record in status.decisions if now - record.time.timestamp() < _EVENT_WITHIN_S]
        events = {}
        for index, record in enumerate(recent):
            fields = record.to_manifest()
            repeat = recent[:index].count(record)  # tells apart equal decisions of the same second
            event = _event(
                KIND,
                metadata,
                [fields, repeat],
                warning=record.action in _WARNINGS,
                reason=record.action,
                message=record.reason,
                at=fields["time"],
            )
            events[event["metadata"]["name"]] = event
        self._created_events &= events.keys()
        for name, event in events.items():
            if name not in self._created_events:
                if await self._create(event):
                    self.decision_counts[event["reason"]] += 1
                self._created_events.add(name)


def _event(
    kind: str, metadata: Metadata, identity: list[object], *, warning: bool, reason: str, message: str, at: str
) -> Manifest:
    """Builds an Event whose name follows from `identity`, so that creating it twice has no effect."""
    subject = {"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": metadata.namespace, "name": f"{metadata.name}.{digest([metadata.uid, *identity])}"},
        "involvedObject": {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind} | subject,
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": MANAGER},
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    }

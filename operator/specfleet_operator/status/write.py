"""Writes a resource's status, and one Event for each decision in it."""

import logging
from collections import Counter
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from specfleet_api.resource import GROUP, KIND, VERSION, DecisionRecord, SpeculativeDeployment, Status
from specfleet_operator.alerts.store import store_alerts
from specfleet_operator.kube.client import MANAGER, ApiError, KubeClient
from specfleet_operator.kube.manifests import Manifest, digest
from specfleet_operator.kube.resource_cache import ResourceCache

log = logging.getLogger(__name__)

_WARNINGS = {"FallBack", "MakeRoom", "Restore"}
"""The actions whose Event has the type Warning."""
_EVENT_WITHIN = timedelta(minutes=10)
"""Older decisions get no Event. It is well inside an Event's life, or a restart would bring expired ones back."""


class StatusWriter:
    """Stores one resource's status, creates the Events of its decisions, and drops its expired alerts."""

    def __init__(self, kube: KubeClient, cache: ResourceCache) -> None:
        self.decision_counts: Counter[str] = Counter()
        """The Events that this process has created, by action."""
        self._kube = kube
        self._cache = cache
        self._created_events: set[str] = set()
        self._events_complete_for: object = None
        """The resource's uid and decisions when every Event was last known to exist."""

    async def write(self, deployment: SpeculativeDeployment, status: Status) -> None:
        metadata = deployment.metadata
        await self._cache.write(deployment, status)
        if self._events_complete_for != (metadata.uid, status.decisions):
            await self._create_events(deployment, status)
            self._events_complete_for = (metadata.uid, status.decisions)
        if any(alert.expires_at <= datetime.now(UTC) for alert in deployment.status.alerts or ()):
            await store_alerts(self._kube, metadata.namespace, metadata.name)

    async def _create_events(self, deployment: SpeculativeDeployment, status: Status) -> None:
        # Events come from the stored decisions and are named after them, so a crash neither loses nor repeats one.
        recent = [record for record in status.decisions if datetime.now(UTC) - record.time < _EVENT_WITHIN]
        made = (_event(deployment, record, recent[:index].count(record)) for index, record in enumerate(recent))
        events = {event["metadata"]["name"]: event for event in made}
        self._created_events &= events.keys()
        for name, event in events.items():
            if name not in self._created_events:
                await self._create_event(event)
                self._created_events.add(name)

    async def _create_event(self, event: Manifest) -> None:
        try:
            await self._kube.create(event)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        else:
            self.decision_counts[event["reason"]] += 1
            log.info("%(namespace)s/%(name)s: %(message)s", event["involvedObject"] | {"message": event["message"]})


def _event(deployment: SpeculativeDeployment, record: DecisionRecord, repeat: int) -> Manifest:
    """Builds a decision's Event. `repeat` tells apart equal decisions of the same second."""
    metadata = deployment.metadata
    fields = record.to_manifest()
    name = f"{metadata.name}.{digest([metadata.uid, fields, repeat])}"
    subject = {"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": metadata.namespace, "name": name},
        "involvedObject": {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND} | subject,
        "type": "Warning" if record.action in _WARNINGS else "Normal",
        "reason": record.action,
        "message": record.reason,
        "source": {"component": MANAGER},
        "firstTimestamp": fields["time"],
        "lastTimestamp": fields["time"],
        "count": 1,
    }

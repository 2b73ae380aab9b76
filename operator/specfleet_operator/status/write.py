"""Writes a resource's status, and one Event for each decision in it."""

import logging
from collections import Counter
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from specfleet_api.resource import GROUP, KIND, VERSION, DecisionRecord, SpeculativeDeployment, Status
from specfleet_operator.alerts import store
from specfleet_operator.kube.client import MANAGER, ApiError, Kube
from specfleet_operator.kube.resource_cache import Record
from specfleet_operator.observe.snapshot import Manifest, digest

log = logging.getLogger(__name__)

_WARNINGS = {"FallBack", "MakeRoom", "Restore"}
_ANNOUNCE_WITHIN = timedelta(minutes=10)
"""Well inside an Event's life, or a restarted operator would bring back those that have expired."""


class Reporter:
    def __init__(self, kube: Kube) -> None:
        self.record = Record(kube)
        self.decided: Counter[str] = Counter()
        """The decisions that this process has announced, by action."""
        self._kube = kube
        self._announced: set[str] = set()
        self._all_announced: object = None

    async def report(self, deployment: SpeculativeDeployment, status: Status) -> None:
        metadata = deployment.metadata
        await self.record.write(deployment, status)
        if self._all_announced != (metadata.uid, status.decisions):
            await self._announce_recent(deployment, status)
            self._all_announced = (metadata.uid, status.decisions)
        if any(alert.expires_at <= datetime.now(UTC) for alert in deployment.status.alerts or ()):
            await store.store(self._kube, metadata.namespace, metadata.name)

    async def _announce_recent(self, deployment: SpeculativeDeployment, status: Status) -> None:
        # Events come from the stored decisions and are named after them, so a crash neither loses nor repeats one.
        recent = [record for record in status.decisions if datetime.now(UTC) - record.time < _ANNOUNCE_WITHIN]
        made = (_event(deployment, record, recent[:index].count(record)) for index, record in enumerate(recent))
        events = {event["metadata"]["name"]: event for event in made}
        self._announced &= events.keys()
        for name, event in events.items():
            if name not in self._announced:
                await self._announce(event)
                self._announced.add(name)

    async def _announce(self, event: Manifest) -> None:
        try:
            await self._kube.create(event)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        else:
            self.decided[event["reason"]] += 1
            log.info("%(namespace)s/%(name)s: %(message)s", event["involvedObject"] | {"message": event["message"]})


def _event(deployment: SpeculativeDeployment, record: DecisionRecord, repeat: int) -> Manifest:
    """`repeat` tells apart equal decisions of the same second."""
    metadata, fields = deployment.metadata, record.to_manifest()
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

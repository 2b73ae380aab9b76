"""Tells the ReplicaSet which pods to stop when the count falls: those with the least work."""

import asyncio
import logging
import math
import time

from specfleet_operator.kube.client import ApiError, Kube
from specfleet_operator.observe.snapshot import Observation, Pod

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_EPOCH_S = 1_700_000_000
"""Keeps a cost that is made from the time within 32 bits."""
_AT_ONCE = 16

log = logging.getLogger(__name__)


def departing(seen: Observation, replicas: int) -> list[Pod]:
    """The ready pods to stop. The ReplicaSet takes those that are not ready first, whatever their cost."""
    if not 0 < replicas < (seen.requested_replicas or 0):
        return []
    return sorted(seen.ready, key=_work)[: max(0, len(seen.ready) - replicas)]


def _work(pod: Pod) -> tuple[float, float]:
    load = pod.reading.load
    return (load.running + load.waiting, load.kv_usage) if load else (math.inf, math.inf)


async def mark_departures(kube: Kube, namespace: str, seen: Observation, replicas: int) -> None:
    """Call it before the count is lowered. A failure costs only the order, since any pod drains before it stops."""
    # Each mark is lower than all earlier ones, so that a pod which was marked and then stayed needs no second write.
    annotations = {DELETION_COST: str(min(-1, _EPOCH_S - int(time.time())))}
    turn = asyncio.Semaphore(_AT_ONCE)

    async def mark(pod: Pod) -> None:
        metadata = {"namespace": namespace, "name": pod.name, "uid": pod.uid, "annotations": annotations}
        try:
            async with turn:
                await kube.merge({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        except ApiError as error:
            log.warning("%s/%s: cannot set the pod's deletion cost: %s", namespace, pod.name, error)

    await asyncio.gather(*map(mark, departing(seen, replicas)))

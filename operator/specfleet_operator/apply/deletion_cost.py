"""Sets the pod deletion cost, so that a scale-down stops the pods with the least work."""

import asyncio
import logging
import math
import time

from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.names import PLAIN_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.state import Decision

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_EPOCH_S = 1_700_000_000
"""Keeps a cost that is made from the time within 32 bits."""
_AT_ONCE = 16
"""The most patches in flight."""

log = logging.getLogger(__name__)


def pods_to_stop(observed: Observation, replicas: int, key: str = "Deployment") -> list[Pod]:
    """The ready pods to stop, so that the Deployment with this `child_key` has `replicas`.

    The ReplicaSet takes those that are not ready first, whatever their cost.
    """
    if not 0 < replicas < observed.requested_of(key):
        return []
    ready = [pod for pod in observed.ready if pod.unloaded == (key == PLAIN_DEPLOYMENT)]
    return sorted(ready, key=_work)[: max(0, len(ready) - replicas)]


def _work(pod: Pod) -> tuple[float, float]:
    """Orders pods by their requests and then their KV usage. A pod whose load is unknown counts as the busiest."""
    load = pod.reading.load
    return (load.running + load.waiting, load.kv_usage) if load else (math.inf, math.inf)


async def set_deletion_costs(kube: KubeClient, namespace: str, observed: Observation, decision: Decision) -> None:
    """Marks the pods to stop. Call it before the count is lowered.

    A failure costs only the order, since any pod drains before it stops.
    """
    # Each mark is lower than all earlier ones, so that a pod which was marked and then stayed needs no second write.
    annotations = {DELETION_COST: str(min(-1, _EPOCH_S - int(time.time())))}
    slots = asyncio.Semaphore(_AT_ONCE)

    async def mark(pod: Pod) -> None:
        metadata = {"namespace": namespace, "name": pod.name, "uid": pod.uid, "annotations": annotations}
        try:
            async with slots:
                await kube.merge({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        except ApiError as error:
            log.warning("%s/%s: cannot set the pod's deletion cost: %s", namespace, pod.name, error)

    counts = {"Deployment": decision.main_replicas, PLAIN_DEPLOYMENT: decision.plain_replicas or 0}
    await asyncio.gather(*(mark(pod) for key, count in counts.items() for pod in pods_to_stop(observed, count, key)))

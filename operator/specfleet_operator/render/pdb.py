"""Builds the engines' PodDisruptionBudget: how many of their pods a node drain may evict at once."""

import math
from datetime import datetime

from specfleet_api.kube.conditions import true_condition
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import labels
from specfleet_operator.observe.snapshot import Observation, Pod

PATIENCE_S = 15 * 60
"""How long a drain waits for a replica that cannot start: enough for a cluster to add a node."""
LOADING_PATIENCE_S = 60 * 60
"""The same for a replica that has a node and has not failed: enough to pull the image and download a large model."""
_REPLICAS_PER_EVICTION = 10
"""One replica in this many may be away."""


def pdb_spec(name: str, replicas: int, observed: Observation, now: float) -> Manifest:
    """Lets a tenth of the replicas that can run be away, and at least one.

    Pods that are not coming are added on top, and so are a new revision's that do not serve, or they would use that
    allowance up. The budget covers workers too, since the eviction of one takes its replica away.
    """
    lost = _lost(replicas, observed, now)
    workers = sum(pod.absent_workers for pod in observed.pods if _stuck(pod, now))
    extra = sum(pod.absent_workers + (not pod.ready) for pod in observed.canary_pods)
    spec = {
        "maxUnavailable": lost + workers + extra + max(1, math.ceil((replicas - lost) / _REPLICAS_PER_EVICTION)),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    # A pod under two budgets can never be evicted. Without a selector, ours covers none.
    return spec if observed.other_pdb else spec | {"selector": {"matchLabels": labels(name)}}


def _lost(replicas: int, observed: Observation, now: float) -> int:
    """The replicas that are not coming, such as those beyond the cluster's GPUs or a quota."""
    stuck = sum(_stuck(pod, now) for pod in observed.pods)
    # A surge pod that is stuck leaves no replica missing.
    missing = max(0, replicas - (len(observed.pods) - stuck))
    refused = true_condition(observed.children.get("Deployment", {}).get("status", {}), "ReplicaFailure")
    if refused and now - datetime.fromisoformat(refused["lastTransitionTime"]).timestamp() > PATIENCE_S:
        return missing
    return min(stuck, missing)


def _stuck(pod: Pod, now: float) -> bool:
    loading = pod.unschedulable is None and pod.failure is None
    return pod.unready_since is not None and now - pod.unready_since > (LOADING_PATIENCE_S if loading else PATIENCE_S)

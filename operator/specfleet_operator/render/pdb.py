"""The disruption budget: how many engines a node drain may evict at once. No I/O."""

import math
from collections.abc import Mapping
from datetime import datetime

from specfleet_api.kube.conditions import true_condition
from specfleet_operator.kube.names import labels
from specfleet_operator.observe.snapshot import Manifest, Observation, Pod

PATIENCE_S = 15 * 60
"""How long a drain waits for a replica that cannot start: enough for a cluster to add a node."""
LOADING_PATIENCE_S = 60 * 60
"""And for one that has a node and has not failed: enough to pull the image and download a large model."""
_SHARE = 10
"""One replica in this many may be away."""


def budget_spec(name: str, replicas: int, seen: Observation, now: float) -> Manifest:
    """It covers workers too, since the eviction of one takes its replica away."""
    lost, workers = _lost(replicas, seen, now), sum(pod.absent_workers for pod in seen.pods if _stuck(pod, now))
    spec = {
        "maxUnavailable": lost + workers + max(1, math.ceil((replicas - lost) / _SHARE)),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    # A pod under two budgets can never be evicted. Without a selector, ours covers none.
    return spec if seen.other_budget else spec | {"selector": {"matchLabels": labels(name)}}


def _lost(replicas: int, seen: Observation, now: float) -> int:
    """The replicas that are not coming, such as those beyond the cluster's GPUs. They would use up the budget."""
    stuck = sum(_stuck(pod, now) for pod in seen.pods)
    # A surge pod that is stuck leaves no replica missing.
    missing = max(0, replicas - (len(seen.pods) - stuck))
    refused = true_condition(seen.children.get("Deployment", {}).get("status", {}), "ReplicaFailure")
    if refused and now - datetime.fromisoformat(refused["lastTransitionTime"]).timestamp() > PATIENCE_S:
        return missing
    return min(stuck, missing)


def _stuck(pod: Pod, now: float) -> bool:
    loading = pod.unschedulable is None and pod.failure is None
    return pod.unready_since is not None and now - pod.unready_since > (LOADING_PATIENCE_S if loading else PATIENCE_S)


def covers(budget: Manifest, pod_labels: Mapping[str, str]) -> bool:
    if (selector := budget["spec"].get("selector")) is None:
        return False
    return selector.get("matchLabels", {}).items() <= pod_labels.items() and all(
        _holds(term, pod_labels.get(term["key"])) for term in selector.get("matchExpressions", [])
    )


def _holds(term: Manifest, value: str | None) -> bool:
    found = value in term["values"] if term["operator"] in ("In", "NotIn") else value is not None
    return found == (term["operator"] in ("In", "Exists"))

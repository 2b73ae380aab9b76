"""Finds a resource's pods by their owner chain, and reads their state."""

import re
from collections.abc import Sequence
from dataclasses import replace

from specfleet_api.kube.labels import CANARY_WEIGHT_ANNOTATION, LEADER, ROLE_LABEL
from specfleet_api.kube.owners import controller_uid, is_owner_chain
from specfleet_api.resource import RuntimeName
from specfleet_operator.kube.manifests import Manifest, annotation, digest
from specfleet_operator.kube.names import ADAPTERS_KEY_PREFIX, LEARNED_FLAG, NODES_ANNOTATION, SETTINGS_ANNOTATION
from specfleet_operator.observe.failures import container_failure, epoch_s, eviction_before, main_container
from specfleet_operator.observe.snapshot import Pod

_FIRST_REPORT_S = 10
"""The kubelet first reports that a pod is not ready within this long of taking it."""


def owned_pods(
    deployment: Manifest,
    replica_sets: Sequence[Manifest],
    pods: Sequence[Manifest],
    settings_digest: str | None,
    *,
    stopping: bool = False,
) -> list[Pod]:
    """The Deployment's live pods by name: those that stay, or those that are `stopping`.

    Any pod can copy our labels, so only those of the Deployment's ReplicaSets count. A pod is current if it is of the
    newest ReplicaSet and, where `settings_digest` is given, was made with those settings.
    """
    revisions = {
        replica_set["metadata"]["uid"]: int(annotation(replica_set, "deployment.kubernetes.io/revision") or 0)
        for replica_set in replica_sets
        if is_owner_chain(replica_set, deployment)
    }
    newest = max(revisions, key=revisions.__getitem__, default=None)

    def is_current(pod: Manifest) -> bool:
        return controller_uid(pod) == newest and settings_digest in (None, annotation(pod, SETTINGS_ANNOTATION))

    def read(pod: Manifest) -> Pod:
        found = read_pod(pod, is_current(pod))
        # A pod that has been ready is past its predecessor's trouble. Its readiness then changed after it started.
        started_at = epoch_s(pod["status"].get("startTime"))
        was_ready = found.ready or (started_at and (found.unready_since or 0) > started_at + _FIRST_REPORT_S)
        return found if was_ready else replace(found, eviction=eviction_before(pod, pods))

    return [
        read(pod)
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"])
        if controller_uid(pod) in revisions
        and ("deletionTimestamp" in pod["metadata"]) == stopping
        and pod["status"].get("phase") not in ("Succeeded", "Failed")
    ]


def read_pod(pod: Manifest, current: bool) -> Pod:
    """Reduces a pod's manifest to what the policy and the status need."""
    conditions = {condition["type"]: condition for condition in pod["status"].get("conditions", [])}
    ready = conditions.get("Ready", {}).get("status") == "True"
    scheduled = conditions.get("PodScheduled", {})
    container = main_container(pod["status"].get("containerStatuses", []))
    declared = main_container(pod["spec"]["containers"])
    changed_at = conditions.get("Ready", {}).get("lastTransitionTime", "")
    failure, failure_until = (None, None) if ready else container_failure(pod, changed_at)
    started_at = container.get("state", {}).get("running", {}).get("startedAt")
    since = changed_at or pod["metadata"].get("creationTimestamp")
    return Pod(
        name=pod["metadata"]["name"],
        uid=pod["metadata"]["uid"],
        ip=pod["status"].get("podIP"),
        ready=ready,
        current=current,
        restarts=container.get("restartCount", 0),
        starts_learned=any(arg.startswith(f"{LEARNED_FLAG}=") for arg in declared.get("args", [])),
        adapters_key=_adapters_key(declared),
        requests=declared.get("resources", {}).get("requests", {}),
        failure=failure,
        failure_until=failure_until,
        waiting=None if ready else _waiting(container, scheduled),
        has_served=not ready and bool(started_at) and changed_at > started_at,
        unschedulable=scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else None,
        unready_since=None if ready else epoch_s(since),
        ready_since=epoch_s(since) if ready else None,
        placement=digest([pod["spec"].get("nodeSelector"), pod["spec"].get("affinity", {}).get("nodeAffinity")]),
        leads=pod["metadata"].get("labels", {}).get(ROLE_LABEL) == LEADER,
        nodes=int(annotation(pod, NODES_ANNOTATION) or 1),
        runtime=RuntimeName.of_pod(pod["metadata"].get("labels", {})),
        canary_weight=_canary_weight(pod),
    )


def _canary_weight(pod: Manifest) -> float:
    text = annotation(pod, CANARY_WEIGHT_ANNOTATION)
    return float(text) if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", text) else 0


def _adapters_key(container: Manifest) -> str:
    sources = (variable.get("valueFrom", {}).get("configMapKeyRef", {}) for variable in container.get("env", []))
    return next((source["key"] for source in sources if source.get("key", "").startswith(ADAPTERS_KEY_PREFIX)), "")


def _waiting(container: Manifest, scheduled: Manifest) -> str | None:
    if not container:  # no kubelet has reported on it, as while a scheduling gate holds it
        return str(scheduled.get("reason") or "Pending")
    reason: str | None = container.get("state", {}).get("waiting", {}).get("reason")
    return None if container.get("lastState") else reason

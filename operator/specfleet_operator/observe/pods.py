"""Finds a resource's pods by their owner chain, and reads their state."""

from collections.abc import Sequence
from datetime import datetime

from specfleet_api.kube.owners import controller_uid, is_owner_chain
from specfleet_api.resource import COMPONENT_LABEL, LEADER, ROLE_LABEL
from specfleet_api.settings import EXIT_CANNOT_START
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import Manifest, annotation, digest
from specfleet_operator.kube.names import ENGINE, GATEWAY, NODES_ANNOTATION, SETTINGS_ANNOTATION
from specfleet_operator.observe.snapshot import Pod

_MESSAGE_LIMIT = 1000
"""The most characters of a container's message that reach a condition."""
_IMAGE_ERRORS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_CONTAINER_ERRORS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
_SHORT_OF_MEMORY = {
    "engine": ("engine", "raise resources.limits.memory or lower kvCache.size"),
    "gateway": ("gateway", "raise gateway.resources.limits.memory"),
    "draft": ("draft worker", "raise draft.pool.resources.limits.memory or lower draft.pool.kvSize"),
}
"""By component: what to call it, and the remedy when it is OOMKilled."""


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

    return [
        read_pod(pod, is_current(pod))
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"])
        if controller_uid(pod) in revisions
        and ("deletionTimestamp" in pod["metadata"]) == stopping
        and pod["status"].get("phase") not in ("Succeeded", "Failed")
    ]


def _main_container(containers: list[Manifest]) -> Manifest:
    """The operator's own container, whatever sidecars the pod has been given."""
    return next((container for container in containers if container["name"] in (ENGINE, GATEWAY)), {})


def read_pod(pod: Manifest, current: bool) -> Pod:
    """Reduces a pod's manifest to what the policy and the status need."""
    conditions = {condition["type"]: condition for condition in pod["status"].get("conditions", [])}
    ready = conditions.get("Ready", {}).get("status") == "True"
    scheduled = conditions.get("PodScheduled", {})
    container = _main_container(pod["status"].get("containerStatuses", []))
    # A container that has been ready since it started is past whatever ended the one before it.
    started_at = container.get("state", {}).get("running", {}).get("startedAt")
    recovered = ready or (started_at and conditions.get("Ready", {}).get("lastTransitionTime", "") > started_at)
    since = conditions.get("Ready", {}).get("lastTransitionTime") or pod["metadata"].get("creationTimestamp")
    return Pod(
        name=pod["metadata"]["name"],
        uid=pod["metadata"]["uid"],
        ip=pod["status"].get("podIP"),
        ready=ready,
        current=current,
        restarts=container.get("restartCount", 0),
        requests=_main_container(pod["spec"]["containers"]).get("resources", {}).get("requests", {}),
        failure=None if recovered else _failure(container, pod["metadata"].get("labels", {}).get(COMPONENT_LABEL)),
        unschedulable=scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else None,
        unready_since=datetime.fromisoformat(since).timestamp() if since and not ready else None,
        placement=digest([pod["spec"].get("nodeSelector"), pod["spec"].get("affinity", {}).get("nodeAffinity")]),
        leads=pod["metadata"].get("labels", {}).get(ROLE_LABEL) == LEADER,
        nodes=int(annotation(pod, NODES_ANNOTATION) or 1),
    )


def _failure(container: Manifest, component: str | None) -> Cause | None:
    """Why a container that is not ready will not become so. It stands while the container tries again."""
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _IMAGE_ERRORS:
        return Cause("ImagePullFailed", waiting.get("message", waiting["reason"])[:_MESSAGE_LIMIT])
    if waiting.get("reason") in _CONTAINER_ERRORS:
        return Cause("ContainerCannotStart", waiting.get("message", waiting["reason"])[:_MESSAGE_LIMIT])

    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    log = ended.get("message", "").strip()
    who, remedy = _SHORT_OF_MEMORY.get(component or "", _SHORT_OF_MEMORY["engine"])
    last_line = log.rpartition("\n")[2]
    if ended.get("reason") == "OOMKilled":
        return Cause("OutOfMemory", f"the {who} was OOMKilled; {remedy}")
    if ended["exitCode"] == EXIT_CANNOT_START:
        _, found, cause = f"\n{log}".rpartition("\nerror: ")
        if not found:
            cause = last_line or "see the pod's log"
        return Cause("EngineCannotStart", cause[:_MESSAGE_LIMIT])
    # A single crash, such as a kill from outside, heals by itself.
    if container.get("restartCount", 0) >= 2 and ended["exitCode"] != 0:
        return Cause("EngineCrashing", f"the {who} exited with {ended['exitCode']}: {last_line}"[:_MESSAGE_LIMIT])
    return None

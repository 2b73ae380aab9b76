"""Finds a resource's pods by their owner chain, and reads their state."""

from collections.abc import Sequence
from datetime import datetime

from specfleet_api.resource import COMPONENT_LABEL, LEADER, ROLE_LABEL
from specfleet_api.settings import EXIT_CANNOT_START
from specfleet_operator.kube.names import ENGINE, GATEWAY, NODES_ANNOTATION
from specfleet_operator.observe.snapshot import Cause, Manifest, Pod, digest
from specfleet_operator.render.pod import SETTINGS_ANNOTATION

_MESSAGE_LIMIT = 1000
_IMAGE_ERRORS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_CONTAINER_ERRORS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
_SHORT_OF_MEMORY = {
    "engine": ("engine", "raise resources.limits.memory or lower kvCache.size"),
    "gateway": ("gateway", "raise gateway.resources.limits.memory"),
    "draft": ("draft worker", "raise draft.pool.resources.limits.memory or lower draft.pool.kvSize"),
}


def controller_uid(manifest: Manifest) -> str | None:
    owners = manifest["metadata"].get("ownerReferences", [])
    return next((str(owner["uid"]) for owner in owners if owner.get("controller")), None)


def owned_pods(
    deployment: Manifest,
    replica_sets: Sequence[Manifest],
    pods: Sequence[Manifest],
    settings: str | None,
    stopping: bool = False,
) -> list[Pod]:
    """Any pod can copy our labels, so only those of our Deployment's ReplicaSets count."""
    revisions = {
        replica_set["metadata"]["uid"]: int(_annotation(replica_set, "deployment.kubernetes.io/revision") or 0)
        for replica_set in replica_sets
        if controller_uid(replica_set) == deployment["metadata"]["uid"]
    }
    newest = max(revisions, key=revisions.__getitem__, default=None)
    return [
        read_pod(
            pod, current=controller_uid(pod) == newest and settings in (None, _annotation(pod, SETTINGS_ANNOTATION))
        )
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"])
        if controller_uid(pod) in revisions
        and ("deletionTimestamp" in pod["metadata"]) == stopping
        and pod["status"].get("phase") not in ("Succeeded", "Failed")
    ]


def _annotation(manifest: Manifest, key: str) -> str:
    return str(manifest["metadata"].get("annotations", {}).get(key, ""))


def _engine(containers: list[Manifest]) -> Manifest:
    """The pod's own, whatever sidecars it has been given."""
    return next((container for container in containers if container["name"] in (ENGINE, GATEWAY)), {})


def read_pod(pod: Manifest, current: bool) -> Pod:
    conditions = {condition["type"]: condition for condition in pod["status"].get("conditions", [])}
    ready = conditions.get("Ready", {}).get("status") == "True"
    scheduled = conditions.get("PodScheduled", {})
    container = _engine(pod["status"].get("containerStatuses", []))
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
        requests=_engine(pod["spec"]["containers"]).get("resources", {}).get("requests", {}),
        failure=None if recovered else _failure(container, pod["metadata"].get("labels", {}).get(COMPONENT_LABEL)),
        unschedulable=scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else None,
        unready_since=datetime.fromisoformat(since).timestamp() if since and not ready else None,
        placement=digest([pod["spec"].get("nodeSelector"), pod["spec"].get("affinity", {}).get("nodeAffinity")]),
        leads=pod["metadata"].get("labels", {}).get(ROLE_LABEL) == LEADER,
        nodes=int(_annotation(pod, NODES_ANNOTATION) or 1),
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
        return Cause("EngineCannotStart", (cause if found else last_line or "see the pod's log")[:_MESSAGE_LIMIT])
    # A single crash, such as a kill from outside, heals by itself.
    if container.get("restartCount", 0) >= 2 and ended["exitCode"] != 0:
        return Cause("EngineCrashing", f"the {who} exited with {ended['exitCode']}: {last_line}"[:_MESSAGE_LIMIT])
    return None

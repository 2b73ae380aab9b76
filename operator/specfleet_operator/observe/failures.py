"""Reads from a pod's status why it does not become ready, and whether that may pass."""

import re
from collections.abc import Sequence
from datetime import datetime

from specfleet_api.kube.labels import COMPONENT_LABEL, ENDPOINT_COMPONENT
from specfleet_api.kube.owners import controller_uid
from specfleet_api.settings import EXIT_CANNOT_START, EXIT_TRY_AGAIN
from specfleet_operator.causes import Cause, Setback
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import ENGINE, GATEWAY, TRAINER

_OWN_CONTAINERS = (ENGINE, GATEWAY, ENDPOINT_COMPONENT)
_MESSAGE_LIMIT = 1000
"""The most characters of a container's message that reach a condition."""
_WAITING: dict[str, tuple[type[Cause], str]] = {
    "ErrImagePull": (Setback, "ImagePullFailed"),
    "ImagePullBackOff": (Setback, "ImagePullFailed"),
    "RegistryUnavailable": (Setback, "ImagePullFailed"),
    "InvalidImageName": (Cause, "ImagePullFailed"),
    "ErrImageNeverPull": (Cause, "ImagePullFailed"),
    "CreateContainerConfigError": (Cause, "ContainerCannotStart"),
    "CreateContainerError": (Cause, "ContainerCannotStart"),
    "RunContainerError": (Cause, "ContainerCannotStart"),
}
"""By the reason for which the kubelet says that a container waits: the kind of failure, and our reason."""
_SHORT_OF_MEMORY = {
    "engine": ("engine", "raise resources.limits.memory or lower kvCache.size"),
    "gateway": ("gateway", "raise gateway.resources.limits.memory"),
    "endpoint": ("endpoint", "raise resources.limits.memory"),
    "draft": ("draft worker", "raise draft.pool.resources.limits.memory or lower draft.pool.kvSize"),
    "trainer": ("trainer", "raise draft.learning.resources.limits.memory"),
}
"""By component: what to call it, and the remedy when it is OOMKilled."""
_DOWNLOAD_FAILED = "cannot download model"
"""How an engine's error begins if it does not know why a download failed, so that it may well work the next time."""
_CRASH_RESTARTS = 2
"""The restarts after which a crash is lasting. A single one, such as a kill from outside, heals by itself."""
_RETRY_MARGIN_S = 60
"""A new attempt is past the last one's failure once it has run twice as long, and this much more."""
_LASTING_EVICTIONS = 3
"""Evictions are lasting once so many pods in a row, each the successor of the last, have met one."""
_EVICTION_WINDOW_S = 3600
"""Those must fall within this time."""
SUCCESSOR_WITHIN_S = 300
"""A pod made this soon after an eviction is taken for the successor."""
_CLOCK_SKEW_S = 10
"""How far a node's clock may be ahead of the API server's."""


def main_container(containers: list[Manifest]) -> Manifest:
    """The operator's own container, whatever sidecars the pod has been given."""
    return next((container for container in containers if container["name"] in _OWN_CONTAINERS), {})


def epoch_s(time: str | None) -> float | None:
    return datetime.fromisoformat(time).timestamp() if time else None


def container_failure(pod: Manifest, unready_since: str) -> tuple[Cause | None, float | None]:
    """Why a pod that is not ready has failed and, while the container tries again, until when that stands."""
    status = pod["status"]
    containers = status.get("containerStatuses", [])
    main = main_container(containers)
    component = pod["metadata"].get("labels", {}).get(COMPONENT_LABEL, ENGINE)
    # A webhook may have injected init containers and sidecars, and the pod waits for those too.
    others = [("init container", each) for each in status.get("initContainerStatuses", [])]
    others += [("container", each) for each in containers if each is not main]
    failures = [(each, _injected_failure(f"{kind} {each['name']}", each)) for kind, each in others]
    for container, failure in [*failures, (main, _main_failure(main, component))]:
        started_at = container.get("state", {}).get("running", {}).get("startedAt")
        # A container that has been ready since it started is past whatever ended the one before it.
        recovered = container.get("ready") or (started_at and unready_since > started_at)
        if failure and not recovered:
            return failure, _stands_until(container)
    return None, None


def _stands_until(container: Manifest) -> float | None:
    started_at = epoch_s(container.get("state", {}).get("running", {}).get("startedAt"))
    if started_at is None:
        return None
    last = _last_exit(container)
    finished_at = epoch_s(last.get("finishedAt")) or 0
    lasted_s = finished_at - (epoch_s(last.get("startedAt")) or finished_at)
    return started_at + 2 * lasted_s + _RETRY_MARGIN_S


def _last_exit(container: Manifest) -> Manifest:
    ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    return dict(ended or {})


def _last_line(ended: Manifest) -> str:
    return str(ended.get("message", "")).strip().rpartition("\n")[2]


def _error_line(ended: Manifest) -> str:
    """The cause in our last `error:` line, or else the last line. A child process may print after its parent."""
    causes: list[str] = re.findall(r"^error: (.*)", ended.get("message", ""), re.MULTILINE)
    return causes[-1].strip() if causes else _last_line(ended)


def _waiting_failure(container: Manifest, prefix: str = "") -> Cause | None:
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") not in _WAITING:
        return None
    kind, reason = _WAITING[waiting["reason"]]
    return kind(reason, (prefix + waiting.get("message", waiting["reason"]))[:_MESSAGE_LIMIT])


def _injected_failure(who: str, container: Manifest) -> Cause | None:
    waiting = _waiting_failure(container, f"{who}: ")
    ended = _last_exit(container)
    if waiting or not ended.get("exitCode"):
        return waiting
    kind = Cause if container.get("restartCount", 0) >= _CRASH_RESTARTS else Setback
    detail = _last_line(ended) or ended.get("reason", "see its log")
    return kind("ContainerCrashing", f"{who} exited with {ended['exitCode']}: {detail}"[:_MESSAGE_LIMIT])


def _main_failure(container: Manifest, component: str) -> Cause | None:
    waiting = _waiting_failure(container)
    ended = _last_exit(container)
    if waiting or not ended:
        return waiting
    who, remedy = _SHORT_OF_MEMORY.get(component, _SHORT_OF_MEMORY[ENGINE])
    if ended.get("reason") == "OOMKilled":
        return Cause("OutOfMemory", f"the {who} was OOMKilled; {remedy}")
    if ended["exitCode"] in (EXIT_CANNOT_START, EXIT_TRY_AGAIN):
        cause = _error_line(ended) or "see the pod's log"
        if ended["exitCode"] == EXIT_TRY_AGAIN or cause.startswith(_DOWNLOAD_FAILED):
            return Setback("DownloadFailed", cause[:_MESSAGE_LIMIT])
        return Cause("EngineCannotStart", cause[:_MESSAGE_LIMIT])
    if container.get("restartCount", 0) >= _CRASH_RESTARTS:
        message = f"the {who} exited with {ended['exitCode']}: {_error_line(ended) or 'see its log'}"
        return Cause("EngineCrashing", message[:_MESSAGE_LIMIT]) if ended["exitCode"] else None
    return None


def job_pod_failure(pod: Manifest) -> str | None:
    """Why a Job's pod, which is never restarted, has failed."""
    container = main_container(pod["status"].get("containerStatuses", []))
    failure = _main_failure(container | {"restartCount": _CRASH_RESTARTS}, TRAINER)
    return failure.message if failure else None


def eviction_before(pod: Manifest, pods: Sequence[Manifest]) -> Cause | None:
    """Why the pod that this one replaces was evicted, or was turned away by its node.

    Such a pod stays behind with the phase Failed, and its ReplicaSet makes a successor that shows nothing wrong.
    """
    owner = controller_uid(pod)
    failed = [each for each in pods if each["status"].get("phase") == "Failed" and controller_uid(each) == owner]
    # A pod that somebody has deleted passes through that phase too, but is given no reason.
    failed = [each for each in failed if each["status"].get("reason")]
    chain = []
    successor = pod
    for each in sorted(failed, key=_ended_at, reverse=True):
        gap_s = _created_at(successor) - _ended_at(each)
        recent = _created_at(pod) - _ended_at(each) < _EVICTION_WINDOW_S
        if recent and -_CLOCK_SKEW_S <= gap_s <= SUCCESSOR_WITHIN_S:
            chain.append(each)
            successor = each
    if not chain:
        return None
    status = chain[0]["status"]
    what = "was evicted" if status["reason"] == "Evicted" else f"failed on its node ({status['reason']})"
    before = f", like the {len(chain) - 1} before it" if len(chain) > 1 else ""
    message = f"pod {chain[0]['metadata']['name']} {what}{before}: {status.get('message', '').strip()}"
    kind = Cause if len(chain) >= _LASTING_EVICTIONS else Setback
    return kind("Evicted", message[:_MESSAGE_LIMIT])


def _created_at(pod: Manifest) -> float:
    return epoch_s(pod["metadata"].get("creationTimestamp")) or 0


def _ended_at(pod: Manifest) -> float:
    """The last time in the status of a pod that has ended."""
    times = [condition.get("lastTransitionTime") for condition in pod["status"].get("conditions", [])]
    times += [_last_exit(container).get("finishedAt") for container in pod["status"].get("containerStatuses", [])]
    return max([_created_at(pod), *(epoch_s(time) or 0 for time in times)])

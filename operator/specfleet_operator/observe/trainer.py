"""Reads the trainer Job and its pods, and whether the store's claim can be mounted."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from specfleet_api.kube.conditions import true_condition
from specfleet_api.kube.owners import controller_uid
from specfleet_api.learning import VERSION_LIMIT, RoundReport, StoreReport
from specfleet_operator.kube.manifests import Manifest, annotation
from specfleet_operator.kube.names import TASK_ANNOTATION
from specfleet_operator.observe.failures import epoch_s, job_pod_failure, main_container
from specfleet_operator.observe.pods import read_pod
from specfleet_operator.observe.snapshot import TrainerJob

BINDING_S = 300
"""A new claim has this long to be bound. Some are bound only once a pod mounts them."""
STARTING_S = 300
"""A Job has this long to make its pod, and the pod to start its container."""
_MOST_VERSIONS = 32
_MOST_TOKENS = 10**12
_ROUND = TypeAdapter(RoundReport)
_STORE = TypeAdapter(StoreReport)


def read_trainer(job: Manifest, labelled_pods: Sequence[Manifest], now: float) -> TrainerJob | None:
    """Returns None for a Job that is being deleted."""
    if "deletionTimestamp" in job["metadata"]:
        return None
    task = annotation(job, TASK_ANNOTATION)
    pods = [pod for pod in labelled_pods if controller_uid(pod) == job["metadata"]["uid"]]
    pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
    for pod in pods:
        if pod["status"].get("phase") == "Succeeded":
            container = main_container(pod["status"].get("containerStatuses", []))
            report = _report(container.get("state", {}).get("terminated", {}).get("message", ""))
            # A trainer that is told to stop also exits with 0, and has no report.
            if report:
                return TrainerJob(task, report=report)
    status = job.get("status", {})
    if true_condition(status, "Complete"):
        return TrainerJob(task, failure="its Job ended without a report that can be read")
    failed = true_condition(status, "Failed")
    if failed:
        causes = filter(None, map(job_pod_failure, pods))
        return TrainerJob(task, failure=next(causes, failed.get("message", "its Job has failed")[:1000]))
    if not pods and _age_s(job, now) > STARTING_S:
        return TrainerJob(task, waiting="its Job has made none, as under a full ResourceQuota; see the Job's Events")
    waits = (_wait(pod, now) for pod in pods if pod["status"].get("phase") == "Pending")
    return TrainerJob(task, waiting=next(filter(None, waits), None))


def _wait(pending: Manifest, now: float) -> str | None:
    pod = read_pod(pending, current=True)
    if pod.failure:
        return pod.failure.message
    if pod.unschedulable is None and _age_s(pending, now) > STARTING_S:
        return f"it has been {pod.waiting or 'Pending'} for over {STARTING_S // 60} minutes; see its Events"
    return pod.unschedulable


def _age_s(manifest: Manifest, now: float) -> float:
    return now - (epoch_s(manifest["metadata"].get("creationTimestamp")) or now)


def _report(message: str) -> RoundReport | StoreReport | None:
    """The report in a termination message, if its numbers are possible."""
    with suppress(ValidationError):
        round_ = _ROUND.validate_json(message)
        rates = (round_.acceptance_before, round_.acceptance_after)
        return round_ if all(0 <= rate <= 1 for rate in rates) and round_.margin >= 0 else None
    with suppress(ValidationError):
        store = _STORE.validate_json(message)
        numbered = len(store.versions) <= _MOST_VERSIONS and all(0 < each <= VERSION_LIMIT for each in store.versions)
        return store if numbered and 0 <= store.new_tokens <= _MOST_TOKENS else None
    return None


def claim_problem(name: str, claim: Manifest | None) -> str | None:
    """Why no pod that mounts this claim could start."""
    if claim is None:
        return f"the claim {name} does not exist"
    if "deletionTimestamp" in claim["metadata"]:
        return f"the claim {name} is being deleted"
    return f"the claim {name} has lost its volume" if claim.get("status", {}).get("phase") == "Lost" else None


def is_unbound(claim: Manifest, now: float) -> bool:
    """Whether a claim has had its time to be bound, and is not. Engines must not wait for it, but the Job may."""
    return claim.get("status", {}).get("phase") != "Bound" and _age_s(claim, now) > BINDING_S

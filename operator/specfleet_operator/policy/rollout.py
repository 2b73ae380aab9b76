"""Lets a rollout finish on a cluster with no spare GPU."""

import re
from collections.abc import Sequence

from specfleet_api.resource import GPU, Spec
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.state import Change


def make_room(spec: Spec, observed: Observation, making_room: bool) -> tuple[bool, Change | None]:
    """Whether an old pod must stop before its successor starts. Once so, it stays so until the rollout ends."""
    if all(pod.current for pod in observed.pods) or spec.rollout.max_unavailable > 0:
        return False, None
    if making_room:
        return True, None
    pod = waiting_for_gpu(observed.pods)
    if pod:
        return True, Change("MakeRoom", f"maxUnavailable 0 -> 1 for this rollout: pod {pod.name} finds no free GPU")
    return False, None


def waiting_for_gpu(pods: Sequence[Pod]) -> Pod | None:
    """A new pod that waits for the GPU of an old one."""
    old = [pod for pod in pods if not pod.current]
    return next((pod for pod in pods if pod.current and any(_would_fit_in_place_of(pod, one) for one in old)), None)


def _would_fit_in_place_of(new: Pod, old: Pod) -> bool:
    # Stopping a serving pod for one that could not run there either would be an outage for nothing.
    if new.placement != old.placement and "node affinity/selector" in (new.unschedulable or ""):
        return False
    lacking = {name.rstrip(".") for name in re.findall(r"Insufficient ([\w./-]+)", new.unschedulable or "")}
    if GPU not in lacking or any(new.requests.get(name) != old.requests.get(name) for name in lacking - {GPU}):
        return False
    new_gpus = int(new.requests.get(GPU, 0))
    old_gpus = int(old.requests.get(GPU, 0))
    return 0 < new_gpus <= old_gpus and new_gpus * new.nodes <= old_gpus * old.nodes

"""Finds what keeps a resource from its spec, and says whether waiting can help. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from specfleet_api.kube.conditions import true_condition
from specfleet_operator.causes import Cause, Setback
from specfleet_operator.kube.names import TRIAL_DEPLOYMENT, kind_of
from specfleet_operator.observe.snapshot import Observation, Pod

SLOW_START_S = 600
"""A pod whose container has not started after this long is named, as when a volume cannot be mounted."""
UNREADY_S = 120
"""A pod that has served is named once it has not been ready for this long, as when its node is lost."""


class Outlook(IntEnum):
    """What to expect of an obstacle, the worst first."""

    LASTING = 0
    """Someone must change something."""
    FAILING = 1
    """It is tried again and again, and counts as lasting if that goes on for long."""
    WAITING = 2
    """Something is under way that may take any time, such as a new node, or a new attempt's load."""


@dataclass(frozen=True)
class Obstacle:
    """One thing that keeps a resource from its spec."""

    cause: Cause
    outlook: Outlook

    @classmethod
    def of(cls, failure: Cause, *, retrying: bool = False) -> "Obstacle":
        """A failure as an obstacle. `retrying` says that a new attempt is running."""
        if not isinstance(failure, Setback):
            return cls(failure, Outlook.LASTING)
        return cls(failure, Outlook.WAITING if retrying else Outlook.FAILING)


def worst_obstacle(observed: Observation, now: float) -> Obstacle | None:
    """Why engines or gateways of the newest template cannot be made, or do not become ready."""
    return min(_obstacles(observed, now), key=lambda obstacle: obstacle.outlook, default=None)


def held_up_draft_worker(observed: Observation, now: float) -> Cause | None:
    """Why a draft worker of the newest template does not become ready. The engines serve without it."""
    waiting = (pod for pod in observed.draft_workers if pod.current and not pod.ready)
    obstacles = (pod_obstacle(pod, now) for pod in waiting)
    return next((obstacle.cause for obstacle in obstacles if obstacle), None)


def _obstacles(observed: Observation, now: float) -> Iterator[Obstacle]:
    for pod in (*observed.pods, *observed.gateways):
        obstacle = pod_obstacle(pod, now) if pod.current and not pod.ready else None
        if obstacle:
            yield obstacle
    for key, child in observed.children.items():
        is_needed = kind_of(key) == "Deployment" and key != TRIAL_DEPLOYMENT
        refused = true_condition(child.get("status", {}), "ReplicaFailure") if is_needed else None
        if refused:
            yield Obstacle.of(Cause("PodsRefused", refused.get("message", "")))


def pod_obstacle(pod: Pod, now: float) -> Obstacle | None:
    """Why a pod that is not ready does not become so."""
    if pod.failure and (pod.failure_until is None or now < pod.failure_until):
        return Obstacle.of(pod.failure, retrying=pod.failure_until is not None)
    unplaced = f"pod {pod.name}: {pod.unschedulable}" if pod.unschedulable is not None else None
    if pod.eviction:
        # A node that evicts is tainted for a while, so the successor often finds none. Both facts are needed then.
        message = "; ".join(filter(None, [pod.eviction.message, unplaced]))
        return Obstacle.of(type(pod.eviction)(pod.eviction.reason, message), retrying=True)
    if unplaced:
        return Obstacle(Cause("Unschedulable", unplaced), Outlook.WAITING)
    unready_s = 0 if pod.unready_since is None else now - pod.unready_since
    if pod.has_served and unready_s > UNREADY_S:
        message = f"pod {pod.name} has not been ready for over {UNREADY_S // 60} minutes; see its node and its Events"
        return Obstacle(Cause("PodNotReady", message), Outlook.WAITING)
    if pod.waiting and unready_s > SLOW_START_S:
        message = f"pod {pod.name} has been {pod.waiting} for over {SLOW_START_S // 60} minutes; see its Events"
        return Obstacle(Cause("SlowStart", message), Outlook.WAITING)
    return None

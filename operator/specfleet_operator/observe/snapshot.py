"""What one pass sees, as plain data."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from specfleet_api.policy import Policy
from specfleet_api.resource import Alert
from specfleet_api.settings import DraftChoice
from specfleet_operator.kube.names import NODES_ANNOTATION

Manifest = dict[str, Any]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Cause:
    """Why something is so, as a condition says it."""

    reason: str
    message: str


class Stall(Exception):
    """A lasting error: retrying cannot help until someone changes something."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message)


@dataclass(frozen=True)
class ReplicaLoad:
    kv_usage: float
    running: int
    waiting: int


@dataclass(frozen=True)
class Work:
    """Counters, or their growth since the last scrape."""

    trials: float = 0
    hits: float = 0
    decode_s: float = 0
    plain_s: float = 0


Histogram = dict[float, float]
"""For each bucket's upper bound in seconds, rising, the count in that bucket alone."""


@dataclass(frozen=True)
class Traffic:
    """The requests' counters, or their growth since the last scrape."""

    seconds: float = 0
    arrived: float = 0
    finished: float = 0
    tokens: float = 0
    preemptions: float = 0
    first_token: Histogram = field(default_factory=dict)
    per_token: Histogram = field(default_factory=dict)


@dataclass(frozen=True)
class Attempt:
    """A draft that is loading, or with an error, one that has failed to."""

    draft: DraftChoice
    error: str = ""


@dataclass(frozen=True)
class GatewayStats:
    """What the gateways see."""

    held: int = 0
    idle: bool = False
    """Whether it is known that none has had a request since the last scrape."""


@dataclass(frozen=True)
class Reading:
    """One scrape of one pod. None is unknown, and never stands for zero."""

    load: ReplicaLoad | None = None
    work: Work | None = None
    level_cost: float | None = None
    policy: Policy | None = None
    problem: str | None = None
    levels: tuple[float, ...] | None = None
    """Trials at each level of the draft, from the first. Like `work`, they are totals or growth."""
    traffic: Traffic | None = None
    draft: DraftChoice | None = None
    attempt: Attempt | None = None
    pool: tuple[str, ...] | None = None
    """The draft workers that it has been given."""


@dataclass(frozen=True)
class Pod:
    """A pod that is ours by its owner chain, and is not stopping."""

    name: str
    uid: str = ""
    ip: str | None = None
    ready: bool = True
    current: bool = True
    """Whether it was made from the newest template."""
    restarts: int = 0
    requests: dict[str, str] = field(default_factory=dict)
    failure: Cause | None = None
    unschedulable: str | None = None
    """The scheduler's message."""
    reading: Reading = Reading()
    unready_since: float | None = None
    """Since when it has not been ready, in seconds since the epoch."""
    placement: str = ""
    """A digest of its node selector and node affinity."""
    leads: bool = False
    """Whether it is the leader of a group of pods."""
    absent_workers: int = 0
    nodes: int = 1


@dataclass(frozen=True)
class Group:
    """A replica of several pods."""

    leader: Manifest
    template: Manifest
    """The one that the leader was made from."""
    stateful_set: Manifest | None = None
    workers: tuple[Manifest, ...] = ()

    @property
    def size(self) -> int:
        """The workers that it needs."""
        return int(self.template["metadata"]["annotations"][NODES_ANNOTATION]) - 1


@dataclass(frozen=True)
class Observation:
    pods: tuple[Pod, ...] = ()
    children: dict[str, Manifest] = field(default_factory=dict)
    """The objects that we own, by `child_key`."""
    foreign: tuple[str, ...] = ()
    """Objects that have the name of a child and are not ours."""
    token: str = field(default="", repr=False)
    """The control token: the Secret's, or a new one if there is none."""
    alerts: tuple[Alert, ...] = ()
    """From the status, the resolved and the expired too."""
    other_budget: bool = False
    """Whether somebody else's PodDisruptionBudget covers the pods."""
    budget_name_taken: bool = False
    """Whether somebody else's has the name of ours, and so stands in for it."""
    groups: tuple[Group, ...] = ()
    has_workers: bool = False
    """Those of a leader that is stopping count too."""
    gateways: tuple[Pod, ...] = ()
    stopping_gateways: tuple[Pod, ...] = ()
    draft_workers: tuple[Pod, ...] = ()
    callers: GatewayStats = GatewayStats()
    other_gateway_budget: bool = False

    @property
    def ready(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.ready]

    @property
    def requested_replicas(self) -> int | None:
        return int(self.children["Deployment"]["spec"]["replicas"]) if "Deployment" in self.children else None

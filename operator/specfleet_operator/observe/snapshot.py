"""What one pass sees of a resource's children and pods, as plain data."""

from dataclasses import dataclass, field

from specfleet_api.learning import RoundReport, StoreReport
from specfleet_api.resource import RuntimeName
from specfleet_api.status import Alert
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import CHILDREN_ANNOTATION, NODES_ANNOTATION, PLAIN_DEPLOYMENT
from specfleet_operator.kube.platform import Platform
from specfleet_operator.runtimes.reading import Reading, SplitCount

_NOT_SCRAPED = Reading()
_ALWAYS_MADE = "Secret,ConfigMap,Service,Deployment"
"""The children that every resource has. They stand in for the Deployment's list when that has been deleted."""


@dataclass(frozen=True)
class GatewayStats:
    """What the gateways report, taken together. Scaling to and from zero rests on it, and so does a canary."""

    held: int = 0
    """The requests that wait for a replica to start."""
    idle: bool = False
    """Whether it is known that none has had a request since the last scrape."""
    split: tuple[SplitCount, ...] = ()


@dataclass(frozen=True)
class Devices:
    """The GPUs, or on CPUs the replicas, that pods hold."""

    engines: int = 0
    draft_pool: int = 0
    training: int = 0
    """Those of the trainer, and of a trial's extra replica."""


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
    """Its container's resource requests."""
    failure: Cause | None = None
    """Why it is not ready. It stands while the container tries again."""
    failure_until: float | None = None
    """If the container is trying again: the time at which it will have got further than the attempt that failed."""
    eviction: Cause | None = None
    """Why the pod that it replaces was evicted, until this one is ready."""
    waiting: str | None = None
    """What it waits in, such as ContainerCreating, if its container has never started."""
    has_served: bool = False
    """Whether a pod that is not ready has been ready since its container started."""
    unschedulable: str | None = None
    """The scheduler's message, if it finds no node."""
    reading: Reading = _NOT_SCRAPED
    savings_read_ago_s: float | None = None
    """The time since an earlier scrape last read its savings counters. None if no scrape of this operator has."""
    unready_since: float | None = None
    """Since when it has not been ready, in seconds since the epoch."""
    ready_since: float | None = None
    """Likewise, since when it has been ready."""
    placement: str = ""
    """A digest of its node selector and node affinity."""
    leads: bool = False
    """Whether it is the leader of a group of pods."""
    absent_workers: int = 0
    """The workers that its group needs and that are not ready."""
    nodes: int = 1
    """The pods in its group."""
    runtime: RuntimeName = RuntimeName.SPECFLEET
    unloaded: bool = False
    """Whether it is of the plain Deployment, and so was started without the draft."""
    starts_learned: bool = False
    """Whether it was told to start with a learned version."""
    adapters_key: str = ""
    """The ConfigMap's key from which it reads its first adapters. Empty if it has no room for any."""
    canary_weight: float = 0
    """The percentage of the traffic that its annotation asks for."""

    @property
    def lacks_version(self) -> bool:
        """Whether it could not read that version, and so has the base draft for as long as it runs."""
        return self.starts_learned and self.reading.draft is not None and not self.reading.draft.learned

    @property
    def takes_policy(self) -> bool:
        return not self.unloaded and self.reading.fixed_because is None


@dataclass(frozen=True)
class WorkerGroup:
    """A replica of several pods: a leader, and the StatefulSet of its workers."""

    leader: Manifest
    template: Manifest
    """The pod template that the leader was made from."""
    stateful_set: Manifest | None = None
    workers: tuple[Manifest, ...] = ()

    @property
    def size(self) -> int:
        """The workers that it needs."""
        return int(self.template["metadata"]["annotations"][NODES_ANNOTATION]) - 1


@dataclass(frozen=True)
class TrainerJob:
    """The trainer Job. It has ended if it has a report or a failure."""

    task: str
    """The id of the task that it was made for."""
    report: RoundReport | StoreReport | None = None
    failure: str | None = None
    waiting: str | None = None
    """Why its pod does not start."""


@dataclass(frozen=True)
class Observation:
    """Everything that a pass knows of the cluster. The policy and the rendering read nothing else of it."""

    pods: tuple[Pod, ...] = ()
    """The engine pods, one for each replica."""
    children: dict[str, Manifest] = field(default_factory=dict)
    """The objects that we own, by `child_key`."""
    foreign: tuple[str, ...] = ()
    """Objects that have the name of a child and are not ours."""
    token: str = field(default="", repr=False)
    """The control token: the Secret's, or a new one if there is none."""
    alerts: tuple[Alert, ...] = ()
    """The alerts in the status, the resolved and the expired too."""
    other_pdb: bool = False
    """Whether somebody else's PodDisruptionBudget covers the pods."""
    pdb_name_taken: bool = False
    """Whether somebody else's PodDisruptionBudget has the name of ours, and so stands in for it."""
    plain_name_taken: bool = False
    """Whether somebody else's Deployment has the name of the plain one, so that the draft cannot be unloaded."""
    groups: tuple[WorkerGroup, ...] = ()
    has_workers: bool = False
    """Whether any worker pod exists. Those of a leader that is stopping count too."""
    unloaded_pods_stop: bool = False
    """Whether any pod of the plain Deployment is stopping."""
    trial_pods: tuple[Pod, ...] = ()
    """The extra engine pods that run a draft on trial. They serve, but count as no replicas."""
    trial_pods_stop: bool = False
    trial_name_taken: bool = False
    canary_pods: tuple[Pod, ...] = ()
    """The extra engine pods that try a new revision of the target. They too count as no replicas."""
    canary_pods_stop: bool = False
    canary_name_taken: bool = False
    trainer: TrainerJob | None = None
    store_problem: str | None = None
    """Why no pod could mount the learning store's claim."""
    store_unbound: bool = False
    """Whether that claim has long been without a volume. Only the trainer waits for it."""
    gateways: tuple[Pod, ...] = ()
    stopping_gateways: tuple[Pod, ...] = ()
    draft_workers: tuple[Pod, ...] = ()
    gateway_stats: GatewayStats = GatewayStats()
    other_gateway_pdb: bool = False
    devices: Devices = Devices()
    platform: Platform = field(default_factory=Platform)

    @property
    def ready(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.ready]

    @property
    def drafting(self) -> list[Pod]:
        """The ready pods whose measurements are those of the spec's draft. An older template may have other models."""
        return [pod for pod in self.ready if pod.current and not pod.unloaded]

    @property
    def fixed_k_pods(self) -> list[Pod]:
        """Those of `drafting` that serve at the K that they started with, whatever the policy is."""
        return [pod for pod in self.drafting if pod.reading.fixed_because is not None]

    @property
    def has_trained_head(self) -> bool:
        """Whether engines that would capture say that their draft is a trained head."""
        return any(pod.reading.capture and pod.reading.capture.state == "head" for pod in self.drafting)

    def made_before(self, key: str) -> bool:
        """Whether the last apply made the child with this `child_key`. If not, its absence is no deletion."""
        annotations = self.children.get("Deployment", {}).get("metadata", {}).get("annotations", {})
        return key in annotations.get(CHILDREN_ANNOTATION, _ALWAYS_MADE).split(",")

    @property
    def requested_replicas(self) -> int | None:
        """The replicas in the engines' Deployments, if the main one exists."""
        if "Deployment" not in self.children:
            return None
        return self.requested_of("Deployment") + self.requested_of(PLAIN_DEPLOYMENT)

    def requested_of(self, key: str) -> int:
        """The replicas in the Deployment with this `child_key`. 0 if there is none."""
        return int(self.children[key]["spec"]["replicas"]) if key in self.children else 0

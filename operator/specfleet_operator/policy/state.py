"""What the policy remembers between passes, and the decision that it hands back. Times are seconds since the epoch.

The state is stored in `status.state`, where each field's name in camel case is its key. Those keys are released, so
no field may be renamed: it would silently take its default after an upgrade. Losing `pod_settings` rolls the fleet,
and losing `swap.serving` skips a draft's canary. A value that equals its default is not stored, so no default may
change either.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field

from specfleet_api.adapters import AdapterChoice
from specfleet_api.kube.salvage import Damage, salvage
from specfleet_api.policy import K_LIMIT, Policy
from specfleet_api.resource import REPLICA_LIMIT, Adapter, Draft, RuntimeName, Target
from specfleet_api.settings import DraftChoice
from specfleet_api.status import AlertAction, Status
from specfleet_operator.causes import Cause
from specfleet_operator.kube.names import ADAPTERS_KEY_PREFIX
from specfleet_operator.policy.learning_state import LearningState, Trial
from specfleet_operator.policy.revision_state import CanaryPlan, RevisionState
from specfleet_operator.policy.state_fields import Amount, Digest, StateModel, Time

_INTERDEPENDENT = {"evidence", "flow", "depth", "scale", "trial", "learning"}
"""The parts whose fields mean nothing apart, so that one bad value resets all of the part."""


_K = Annotated[int, Field(ge=0, le=K_LIMIT)]
_Count = Annotated[int, Field(ge=0, le=2 * REPLICA_LIMIT)]
"""A rollout can double the pods."""
_Bucket = Annotated[str, Field(pattern=r"^[0-9.]+(e[-+][0-9]+)?:([0-9.]+(e[-+][0-9]+)?|inf)$")]


class Trend(StateModel):
    """Speculation counts with a longer memory than `AcceptanceStats`, all made at one K. K is tuned on these."""

    k: _K = 0
    trials: Amount = 0
    hits: Amount = 0
    levels: tuple[Amount, ...] | None = None
    """Trials at each level of the draft, up to K. None if no pod counts them."""
    decode_s: Amount = 0
    plain_s: Amount = 0
    at: Time = 0
    """When counts were last added."""


class AcceptanceStats(StateModel):
    """`SpeculationCounts` summed over the replicas, with exponential decay. Fallback is decided on these."""

    models: str = ""
    """A digest of the target and the draft that they were measured on."""
    trials: Amount = 0
    hits: Amount = 0
    tried_at: Time = 0
    """When trials were last added."""
    decode_s: Amount = 0
    plain_s: Amount = 0
    decoded_at: Time = 0
    """When decoding time was last added."""
    trend: Trend = Trend()
    streak_trials: Amount = 0
    streak_hits: Amount = 0
    """Where trials are sparse: the latest ones, for as long as they speak for entering or leaving fallback."""


class TrafficStats(StateModel):
    """`Traffic` summed over the replicas, with exponential decay. Empty while there are no requests."""

    at: Time = 0
    """When traffic was last added."""
    pods: _Count = 0
    """The replicas that reported it then."""
    seconds: Amount = 0
    """The time that the counts cover."""
    pod_seconds: Amount = 0
    """That time, summed over the replicas."""
    arrived: Amount = 0
    finished: Amount = 0
    tokens: Amount = 0
    long_finished: Amount = 0
    long_tokens: Amount = 0
    """These two decay slowly, and their ratio is the usual length of a reply."""
    latencies: dict[str, dict[_Bucket, Amount]] = Field(default_factory=dict)
    """For each objective, the requests in each bucket that has any, by its bounds as `low:high`."""


class FallbackCause(StrEnum):
    """Why K is 0. The values are stored, and shown in the condition Speculating."""

    ACCEPTANCE = "acceptance was too low"
    NO_GAIN = "speculation measured no gain"
    KV = "requests needed the draft's KV"
    """Only older releases store it."""


class KState(StateModel):
    """K, the timers that delay its moves, and the history of fallback."""

    k: _K = 0
    """What the spec and the measurements ask for. 0 is fallback."""
    ceiling: _K | None = None
    """The largest K that alerts allow."""
    basis: str = ""
    """A digest of the settings from which K started. When they change, K starts again."""
    raising: bool = False
    off_since: Time | None = None
    """Since when K has been clearly too low (if `raising`) or too high."""
    tuned_for: Amount | None = None
    """The acceptance rate at which measurements last moved K, or 1 if K was lifted to `max_k` without a rate."""
    rest: FallbackCause = FallbackCause.ACCEPTANCE
    """The cause of the last fallback."""
    turning: FallbackCause | None = None
    """The cause that is being timed: one that calls for fallback or, in fallback, one that is over."""
    turning_since: Time = 0
    promised: Amount = 0
    """The speed-up that was predicted when the last fallback began."""
    switched_at: Time = 0
    """When fallback last began or ended."""
    relapses: _Count = 0
    """Fallbacks in a row that came soon after a recovery."""
    prober: str | None = None
    """In fallback, the one pod that still tries the draft."""
    prober_since: Time = 0
    advised: _Count | None = None
    """Under Advisory control, the K that was last advised."""
    advised_at: Time = 0
    """When that advice was last due."""

    @property
    def in_force(self) -> int:
        """The K that the engines get."""
        return self.k if self.ceiling is None else min(self.k, self.ceiling)


class Capacity(StateModel):
    """What has been learnt of one replica's throughput, in tokens a second."""

    proven: Amount | None = None
    """The most that it has made well within the SLO."""
    strained: Amount | None = None
    """What it made when an overload last added replicas."""
    strained_at: Time = 0


class ScaleState(StateModel):
    """The number of replicas, the timers that delay its changes, and the learnt capacity."""

    replicas: _Count | None = None
    floor: _Count = 0
    """The fewest that alerts allow."""
    floor_met_at: Time | None = None
    """Since when the replicas that a scale-up alert asked for have been ready."""
    unused_replicas: _Count | None = None
    """`spec.replicas` as last seen while autoscaling was set."""
    needed: _Count | None = None
    """The count above `replicas` that the load has asked for since `since`."""
    since: Time = 0
    enough: _Count | None = None
    """The count below `replicas` that the load asked for in the last pass."""
    peaks: tuple[tuple[_Count, Time], ...] = ()
    """Higher counts that it asked for within the scaleDownDelay, each with when it ceased to."""
    shrunk_at: Time = 0
    """When the load last removed replicas."""
    loading_at: Time | None = None
    """When a pod was last seen to load."""
    checked_at: Time | None = None
    """When `enough` was asked for."""
    basis: str = ""
    """A digest of the settings under which `capacities` were measured."""
    capacities: dict[int, Capacity] = Field(default_factory=dict)
    """By regime."""
    regime: _Count = 0
    """The acceptance rate in quarters, or 0 without a draft at work. A replica's capacity depends on it."""
    regime_at: Time = 0
    """When the regime last changed."""
    handover_s: Annotated[int, Field(ge=0, le=10**8)] = 0
    """The last scaleDownDelay, kept for when autoscaling is removed."""
    hold_until: Amount | None = None
    """Once autoscaling has been removed, the count does not fall before this time."""
    advised: _Count | None = None
    """Under Advisory control, the count that was last advised."""
    advised_at: Time = 0
    """When that advice was last due."""

    @property
    def capacity(self) -> Capacity:
        """The capacity in the present regime."""
        return self.capacities.get(self.regime) or Capacity()

    @property
    def overload_tokens_per_s(self) -> float | None:
        """The throughput at which a replica is known to be overloaded.

        Where the present regime has no figure, what was too much with a better draft is too much now.
        """
        rates = [known.strained for regime, known in self.capacities.items() if regime >= self.regime]
        return self.capacity.strained or min(filter(None, rates), default=None)

    def without_timers(self) -> Self:
        """A copy in which no delay is running, up or down."""
        return self.replace(needed=None, enough=None, checked_at=None, peaks=())


class AlertEffect(StateModel):
    """What one firing alert does."""

    name: str
    action: AlertAction
    bound: _Count | None = None
    """The fewest replicas, or the largest K. None if the spec keeps the alert from acting."""


class DraftCanary(StateModel):
    """The one pod that tries a new draft before the others get it."""

    draft: Draft
    pod: str
    restarts: int
    """The pod's restart count when it was chosen."""


class SwapState(StateModel):
    """Which draft serves, and how far a change of draft has got."""

    basis: str = ""
    """A digest of the target that `serving` is for."""
    serving: Draft | None = None
    """The draft in force. It follows the spec's once the canary has loaded that."""
    trial: DraftCanary | None = None
    starts: tuple[tuple[Digest, Draft], ...] = ()
    """By `target_key`, newest first: the draft that a pod starts with. Pods of an older template need theirs."""
    restart: Digest = ""
    """A digest of the last draft for which pods had to be replaced."""
    judged: Digest = ""
    """A digest of the two drafts in the last trial of one that the spec named."""


class UnloadState(StateModel):
    """Whether the draft is unloaded, and the timer that delays a change of that."""

    active: bool = False
    """Whether all replicas but one are to run without the draft."""
    basis: str = ""
    """The `KState.basis` that the rest belongs to."""
    since: Time | None = None
    """Since when K has been 0 or, if `active`, has recovered."""
    reloaded_at: Time = 0
    relapses: _Count = 0
    """Unloads in a row for a fallback that came soon after a reload."""
    advised: bool = False
    """Under Advisory control, whether the change that is due has been advised."""


class AdaptersState(StateModel):
    """What the operator remembers of the LoRA adapters."""

    listed: dict[str, str] = Field(default_factory=dict)
    """By name: a digest of each of the spec's adapters, as last seen."""
    served: tuple[str, ...] = ()
    """The names of those that a ready pod serves, in any version."""
    stand_ins: tuple[Adapter, ...] = ()
    """The earlier versions that serve because the spec's have failed to load. New pods start with these."""


class PolicyState(StateModel):
    """All that is stored in `status.state`."""

    evidence: AcceptanceStats = AcceptanceStats()
    flow: TrafficStats = TrafficStats()
    depth: KState = KState()
    scale: ScaleState = ScaleState()
    effects: dict[str, AlertEffect] = Field(default_factory=dict)
    """By the alert's fingerprint."""
    swap: SwapState = SwapState()
    unload: UnloadState = UnloadState()
    adapters: AdaptersState = AdaptersState()
    trial: Trial | None = None
    learning: LearningState = LearningState()
    revision: RevisionState = RevisionState()
    runtime: RuntimeName = RuntimeName.SPECFLEET
    """The spec's runtime as last seen."""
    target: Target | None = None
    """The spec's `target.at_start` as last seen."""
    fixed_draft: Draft | None = None
    """Likewise the draft, if it is one that only new pods can take."""
    making_room: bool = False
    """Whether, in this rollout, an old pod stops before its successor starts."""
    pod_settings: str = ""
    """A digest of the spec's part in the pod template, as last applied. Empty before the first apply."""

    @classmethod
    def load(cls, status: Status) -> Self:
        """Reads the stored state, less any parts that are invalid."""
        return cls.salvage(status)[0]

    @classmethod
    def salvage(cls, status: Status, now: float | None = None) -> tuple[Self, list[Damage]]:
        """Reads the stored state, and says what was invalid and has been reset."""
        state, damage = salvage(cls, status.state or {}, now)
        fresh = cls()
        broken = _INTERDEPENDENT & {each.path[0] for each in damage}
        return state.replace(**{part: getattr(fresh, part) for part in broken}), damage

    def to_stored(self) -> dict[str, Any]:
        """The form for `status.state`, which `kubectl describe` prints: only what differs from its default."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


@dataclass(frozen=True)
class Change:
    """One thing that the policy did. It becomes an entry in `status.decisions`, and an Event."""

    action: str
    reason: str


@dataclass(frozen=True)
class AdapterPlan:
    """The LoRA adapters of the pods whose `adapters_key` is `key`."""

    key: str = ADAPTERS_KEY_PREFIX
    wanted: tuple[AdapterChoice, ...] = ()
    at_start: tuple[AdapterChoice, ...] = ()
    """Those that a pod loads before it turns ready. They are the ones that the others serve, where those differ."""
    required: frozenset[str] = frozenset()
    """The names that a ready pod serves. A new pod must load these, or a rollout would take them out of service."""


@dataclass(frozen=True)
class Decision:
    """What one pass wants of the pods, and the state for the next pass."""

    state: PolicyState
    policy: Policy
    replicas: _Count
    max_unavailable: int
    changes: tuple[Change, ...] = ()
    limit: Cause | None = None
    """What keeps the replicas from following the load."""
    swaps: dict[str, DraftChoice] = field(default_factory=dict)
    """By pod: the draft that it is to be told to load."""
    plain_replicas: int | None = None
    """The replicas of the plain Deployment, whose pods lack the draft. None if there is to be no such Deployment."""
    displaced_replicas: int = 0
    """By how many the main Deployment is short of `replicas`, for the plain one or for a new revision's pod."""
    trial_replicas: int | None = None
    """The replicas of the trial's Deployment. None if there is to be no such Deployment."""
    trial_policies: dict[str, Policy] = field(default_factory=dict)
    """By pod: the policy of one that runs a trial while the others are in fallback."""
    adapters: AdapterPlan = field(default_factory=AdapterPlan)
    canary: CanaryPlan = field(default_factory=CanaryPlan)

    @property
    def main_replicas(self) -> int:
        """The replicas of the main Deployment. While they move, its and `plain_replicas` include a rollout's surge."""
        return self.replicas - self.displaced_replicas

    def policy_for(self, pod: str) -> Policy:
        """The policy of one pod. Only the prober's and that of a trial's pod differ from `policy`."""
        return self.trial_policies.get(pod) or replace(self.policy, probe=pod == self.state.depth.prober)

"""What the policy remembers between passes, and what it hands back. Times are seconds since the epoch."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from pydantic import Field, ValidationError

from specfleet_api.policy import Policy
from specfleet_api.resource import AlertAction, Draft, Model, Status
from specfleet_api.settings import DraftChoice
from specfleet_operator.observe.snapshot import Cause


class Memory(Model):
    def but(self, **changes: Any) -> Self:
        assert changes.keys() <= type(self).model_fields.keys()
        return self.model_copy(update=changes)


class Trend(Memory):
    """Counts with a longer memory, all made at one K."""

    k: int = 0
    trials: float = 0
    hits: float = 0
    levels: tuple[float, ...] | None = None
    """Trials at each level, to K. None if no pod counts them."""
    decode_s: float = 0
    plain_s: float = 0
    at: float = 0


class AcceptanceStats(Memory):
    """Counts pooled over the replicas, with older ones fading."""

    models: str = ""
    """A digest of the models that they were measured on."""
    trials: float = 0
    hits: float = 0
    tried_at: float = 0
    decode_s: float = 0
    plain_s: float = 0
    decoded_at: float = 0
    trend: Trend = Trend()


class TrafficStats(Memory):
    """The requests of all replicas, with older ones fading. Empty while there are none."""

    at: float = 0
    pods: int = 0
    seconds: float = 0
    pod_seconds: float = 0
    arrived: float = 0
    finished: float = 0
    tokens: float = 0
    long_finished: float = 0
    long_tokens: float = 0
    """These two fade slowly, and give the usual length of a reply."""
    latencies: dict[str, dict[str, float]] = Field(default_factory=dict)
    """For each objective, the requests in each bucket that has any, by its bounds as `low:high`."""


class FallbackState(StrEnum):
    """Why the draft rests."""

    ACCEPTANCE = "acceptance was too low"
    NO_GAIN = "speculation measured no gain"
    KV = "requests needed the draft's KV"


class KState(Memory):
    k: int = 0
    """What the spec and the measurements ask for."""
    ceiling: int | None = None
    """What alerts allow."""
    basis: str = ""
    """A digest of the settings from which K started."""
    raising: bool = False
    off_since: float | None = None
    """Since when K has been clearly too low (if `raising`) or too high."""
    tuned_for: float | None = None
    """The acceptance at which measurements last moved K."""
    rest: FallbackState = FallbackState.ACCEPTANCE
    turning: FallbackState | None = None
    turning_since: float = 0
    """Since when `turning` has spoken for fallback or, in fallback, has been over."""
    promised: float = 0
    """The speed-up that was predicted when the draft last rested."""
    switched_at: float = 0
    """When the draft last rested or resumed."""
    relapses: int = 0
    """Fallbacks in a row that came soon after a recovery."""
    prober: str | None = None
    prober_since: float = 0
    advised: int | None = None
    advised_at: float = 0
    """When that advice was last due."""

    @property
    def in_force(self) -> int:
        return self.k if self.ceiling is None else min(self.k, self.ceiling)


class Capacity(Memory):
    """The tokens a second of one replica."""

    proven: float | None = None
    """The most that it has made well within the SLO."""
    strained: float | None = None
    """What it made when the load last added replicas."""
    strained_at: float = 0


class Scale(Memory):
    replicas: int | None = None
    floor: int = 0
    """The fewest that alerts allow."""
    needed: int | None = None
    """The count above `replicas` that the load has asked for since `since`."""
    since: float = 0
    enough: int | None = None
    """The count below `replicas` that the load asked for in the last pass."""
    peaks: tuple[tuple[int, float], ...] = ()
    """Higher counts that it asked for within the scaleDownDelay, each with when it ceased to."""
    shrunk_at: float = 0
    loading_at: float | None = None
    """When a pod was last seen to load."""
    checked_at: float | None = None
    """When `enough` was asked for."""
    basis: str = ""
    """A digest of the settings under which `capacities` were measured."""
    capacities: dict[int, Capacity] = Field(default_factory=dict)
    """By regime: acceptance in quarters, and 0 without a draft at work."""
    regime: int = 0
    regime_at: float = 0
    handover_s: int = 0
    """The last scaleDownDelay, kept for when autoscaling is removed."""
    hold_until: float | None = None
    advised: int | None = None
    advised_at: float = 0

    @property
    def capacity(self) -> Capacity:
        return self.capacities.get(self.regime) or Capacity()

    @property
    def strained(self) -> float | None:
        """What was too much with a better draft is too much now."""
        rates = [known.strained for regime, known in self.capacities.items() if regime >= self.regime]
        return self.capacity.strained or min(filter(None, rates), default=None)

    def untimed(self) -> Self:
        """With no delay running."""
        return self.but(needed=None, enough=None, checked_at=None, peaks=())


class Effect(Memory):
    """What one firing alert does."""

    name: str
    action: AlertAction
    bound: int | None = None
    """The fewest replicas, or the largest K. None if the spec keeps the alert from acting."""


class Trial(Memory):
    """The one pod that has been told of a new draft."""

    draft: Draft
    pod: str
    restarts: int


class Swap(Memory):
    basis: str = ""
    """A digest of the target that `serving` is for."""
    serving: Draft | None = None
    trial: Trial | None = None
    starts: tuple[tuple[str, Draft], ...] = ()
    """By `target_key`, newest first: the draft that a pod starts with. Pods of an older template need theirs."""
    restart: str = ""
    """A digest of the last draft for which pods had to be replaced."""


class PolicyState(Memory):
    evidence: AcceptanceStats = AcceptanceStats()
    flow: TrafficStats = TrafficStats()
    depth: KState = KState()
    scale: Scale = Scale()
    effects: dict[str, Effect] = Field(default_factory=dict)
    """By the alert's fingerprint."""
    swap: Swap = Swap()
    making_room: bool = False
    pod_settings: str = ""
    """A digest of the spec's part in the pod template, as last applied. Empty before the first apply."""

    @classmethod
    def recall(cls, status: Status) -> "PolicyState":
        try:
            return cls.model_validate(status.state or {})
        except ValidationError:
            return cls()


@dataclass(frozen=True)
class Change:
    action: str
    reason: str


@dataclass(frozen=True)
class Decision:
    state: PolicyState
    policy: Policy
    replicas: int
    max_unavailable: int
    changes: tuple[Change, ...] = ()
    limit: Cause | None = None
    """What keeps the replicas from following the load."""
    swaps: dict[str, DraftChoice] = field(default_factory=dict)
    """By pod: the draft that it is to be told to load."""

    def policy_for(self, pod: str) -> Policy:
        return replace(self.policy, probe=pod == self.state.depth.prober)

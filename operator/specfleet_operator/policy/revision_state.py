"""What the policy remembers of the target's revisions, and what it wants of the pods that try a new one."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from specfleet_api.policy import WORST_BITS_PER_BYTE, Policy
from specfleet_api.resource import Spec
from specfleet_api.split import SplitOutcome
from specfleet_operator.causes import Cause
from specfleet_operator.policy.state_fields import Amount, Digest, StateModel, Time

_Score = Annotated[float, Field(ge=0, le=WORST_BITS_PER_BYTE)]
_Text = Annotated[str, Field(max_length=4000)]


class Moments(StateModel):
    """The count, the sum and the sum of squares of some samples."""

    count: Amount = 0
    total: Annotated[float, Field(ge=-1e15, le=1e15)] = 0
    squares: Amount = 0

    @classmethod
    def of(cls, sample: float) -> Self:
        return cls(count=1, total=sample, squares=sample**2)

    def __add__(self, other: Self) -> Self:
        return self.replace(
            count=self.count + other.count, total=self.total + other.total, squares=self.squares + other.squares
        )

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def spread(self) -> float:
        """The sum of the squared distances from the mean."""
        return max(0, self.squares - self.count * self.mean**2)


class Side(StateModel):
    """What the old pods, or the canary's, have done while they shared the traffic."""

    pod_seconds: Amount = 0
    replies: Amount = 0
    errors: Amount | None = None
    """None while no pod has counted them."""
    tokens: Amount = 0
    uncached_tokens: Amount = 0
    """Prompt tokens that were not in the prefix cache."""
    trials: Amount = 0
    hits: Amount = 0
    decode_s: Amount = 0
    plain_s: Amount = 0
    token_time: dict[Annotated[int, Field(ge=0, le=64)], Moments] = Field(default_factory=dict)
    """log(seconds per token), one sample for each scrape of a pod, by 2 * log2(the pod's batch size)."""
    first_token: Moments = Moments()
    """Likewise for the time to the first token."""


class Phase(StrEnum):
    CHECK = "Check"
    CANARY = "Canary"
    FAILED = "Failed"


class Candidate(StateModel):
    """A new revision that has not been promoted."""

    attempt: Digest
    """A digest of all that its pods are made from. Any change of that starts again."""
    terms: Digest = ""
    """A digest of `rollout.canary`. A change gives a failed revision another try."""
    phase: Phase = Phase.CHECK
    bits_per_byte: _Score | None = None
    failure: _Text = ""
    displaced: Annotated[int, Field(ge=0)] = 0
    """How many old replicas have given way to its pod."""
    displaced_at: Time = 0
    restarts: dict[str, int] = Field(default_factory=dict)
    """By pod: its restart count when it was first ready."""
    at: Time = 0
    """When the canary was last looked at."""
    elapsed_s: Amount = 0
    """For how long it has been looked at."""
    served_s: Amount = 0
    """For how much of that time it had its share of the traffic."""
    old: Side = Side()
    new: Side = Side()
    split: dict[SplitOutcome, Amount] = Field(default_factory=dict)
    """The requests that gateways and endpoints have split."""


class Revision(StateModel):
    """A revision that has served, or has been promoted."""

    id: _Text
    bits_per_byte: _Score | None = None
    reverted: bool = False
    """Whether it has been given up for the one before it, so that it must be tried again to come back."""


class RevisionState(StateModel):
    """Which revision of the target serves, and how far a new one has got."""

    serving: Revision | None = None
    """None until a pod has been ready."""
    previous: Revision | None = None
    candidate: Candidate | None = None


@dataclass(frozen=True)
class CanaryPlan:
    """What one pass wants of the Deployment NAME-canary."""

    spec: Spec | None = None
    """The spec of a revision that is not in force yet."""
    replicas: int | None = None
    """None if there is to be no such Deployment."""
    weight: float = 0
    """The percentage of the traffic for its pods."""
    displaced: int = 0
    """By how many replicas the old revision runs short."""
    policy: Policy = field(default_factory=Policy)
    progress: Cause | None = None
    failure: Cause | None = None

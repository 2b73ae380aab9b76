"""The status of a SpeculativeDeployment, and the parts that a SpeculativeEndpoint's shares."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from specfleet_api.fields import Model
from specfleet_api.savings import Savings


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    last_transition_time: datetime
    observed_generation: int


class DecisionRecord(Model):
    time: datetime = Field(description="When it was made.")
    action: str = Field(description="What was done. It is also the reason of the Event.")
    reason: str = Field(description="Why, with the numbers.")


class SpeculationStatus(Model):
    k: int = Field(description="The depth in force. 0 in fallback, when disabled, and without a draft.")
    acceptance_rate: float | None = Field(
        default=None, description="How often the draft's first choice was right, lately. Absent without recent traffic."
    )
    speedup: float | None = Field(
        default=None, description="Decoding speed over that of plain decoding, lately. Absent without recent traffic."
    )


class LearningPhase(StrEnum):
    COLLECTING = "Collecting"
    TRAINING = "Training"
    TRIAL = "Trial"


class VersionOutcome(StrEnum):
    BASE = "Base"
    TRAINED = "Trained"
    PROMOTED = "Promoted"
    REJECTED = "Rejected"
    REVERTED = "Reverted"


class DraftVersion(Model):
    version: int = Field(description="Its number. 0 is draft.model itself.")
    outcome: VersionOutcome = Field(description="What last became of it. Trained is a version that awaits its trial.")
    held_out_acceptance: float | None = Field(default=None, description="Its acceptance rate on held-out replies.")
    acceptance_rate: float | None = Field(default=None, description="Its acceptance rate when it last served.")
    speedup: float | None = Field(default=None, description="Its speed over plain decoding's when it last served.")
    gain: float | None = Field(default=None, gt=0, le=100, description="Its speed over version 0's, by its trials.")


class LearningStatus(Model):
    phase: LearningPhase = Field(description="Collecting samples, training on them, or trying a version on traffic.")
    version: int = Field(description="The version that serves. 0 is draft.model itself.")
    new_tokens: int = Field(default=0, description="The reply tokens captured since the last round.")
    round_tokens: int = Field(default=0, description="The count at which the next round starts.")
    versions: list[DraftVersion] = Field(default_factory=list, description="The last ten, oldest first.")


class AlertAction(StrEnum):
    SCALE_UP = "scale-up"
    FALLBACK = "fallback"
    REDUCE_K = "reduce-k"


class Alert(Model):
    fingerprint: str = Field(description="Alertmanager's name for the alert's labels.")
    name: str = Field(description="Its alertname.")
    action: AlertAction = Field(description="Its label specfleet_action.")
    starts_at: datetime = Field(description="When it began to fire, or once resolved, when it ended.")
    expires_at: datetime = Field(description="When it is forgotten, unless Alertmanager repeats it.")
    resolved: bool = Field(default=False, description="It has ended, and is kept so that a late copy has no effect.")

    def firing(self, now: float) -> bool:
        """Whether it has neither resolved nor expired. `now` is in seconds since the epoch."""
        return not self.resolved and now < self.expires_at.timestamp()


class BaseStatus(Model):
    observed_generation: int = Field(default=-1, description="The generation of the spec that this status describes.")
    conditions: list[Condition] = Field(default_factory=list)


class Status(BaseStatus):
    conditions: list[Condition] = Field(
        default_factory=list,
        description="Ready, Reconciling, Stalled, Degraded, Speculating, MetricsAvailable, ScalingLimited,"
        " DraftLoaded, AdaptersLoaded and Learning.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    replicas: int | None = Field(default=None, description="Replicas that exist and are not stopping.")
    ready_replicas: int | None = Field(default=None, description="Replicas that can serve.")
    selector: str | None = Field(default=None, description="The label selector of the engine pods, less any workers.")
    url: str | None = Field(default=None, description="The Service's address inside the cluster.")
    image: str | None = Field(default=None, description="The engine image in use.")
    speculation: SpeculationStatus | None = Field(default=None, description="Speculation over all replicas.")
    learning: LearningStatus | None = Field(default=None, description="What draft.learning has done.")
    savings: Savings | None = Field(default=None, description="What it has used and, by estimate, saved.")
    kv_usage: float | None = Field(default=None, description="The mean share of the KV pool that requests hold.")
    decisions: list[DecisionRecord] = Field(default_factory=list, description="The last ten, oldest first.")
    alerts: list[Alert] | None = Field(default=None, description="What Alertmanager has sent for this resource.")
    state: dict[str, Any] | None = Field(
        default=None, description="The operator's memory between passes. Its contents may change in any release."
    )

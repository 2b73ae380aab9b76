"""`status.savings`: what a resource has used and saved. It is also the operator's ledger, to which each pass adds."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from specfleet_api.fields import Model

FIGURE_LIMIT = 10**15
KEPT_PERIODS = 31
Figure = Annotated[float, Field(ge=-FIGURE_LIMIT, le=FIGURE_LIMIT)]
Unsigned = Annotated[float, Field(ge=0, le=FIGURE_LIMIT)]


class Amount(Model):
    device_hours: Figure = Field(default=0, description="Hours of one GPU, or of one replica on CPUs.")
    money: Figure | None = Field(default=None, description="Each hour at the price of its time. Absent without one.")


class MemoryVerdict(StrEnum):
    EARNS = "Earns"
    DOES_NOT_EARN = "DoesNotEarn"
    UNKNOWN = "Unknown"


class DraftMemory(Model):
    verdict: MemoryVerdict = Field(
        default=MemoryVerdict.UNKNOWN, description="Earns if savedHours is above costHours. Unknown on little traffic."
    )
    kv_share: float = Field(default=0, ge=0, le=1, description="The share of the room for KV that the draft takes.")
    busy_hours: Unsigned = Field(default=0, description="The device-hours of work that this was judged on.")
    saved_hours: Figure = Field(default=0, description="The device-hours that the draft saved in them.")
    cost_hours: Unsigned = Field(default=0, description="kvShare of the device-hours in which KV was short.")


class Period(Model):
    start: datetime = Field(description="When it began.")
    used: Figure = Field(default=0, description="Device-hours used.")
    cost: Figure | None = Field(default=None, description="The money for those.")
    draft: Figure = Field(default=0, description="Device-hours saved by the draft.")
    lookup: Figure = Field(default=0, description="Device-hours saved by lookup.")
    learning: Figure = Field(default=0, description="Device-hours saved by learning.")
    against_peak: Figure = Field(default=0, description="Device-hours saved against a fleet held at its peak.")


def _write_period(period: Period) -> str:
    return " ".join(f"{name}={value}" for name, value in period.to_manifest().items() if value != 0 or name == "cost")


def _read_period(value: object) -> object:
    return dict(pair.split("=", 1) for pair in value.split()) if isinstance(value, str) else value


PeriodLine = Annotated[
    Period, BeforeValidator(_read_period), PlainSerializer(_write_period), WithJsonSchema({"type": "string"})
]
"""A period, stored as one line of `name=value` pairs, so that the history does not swamp `kubectl describe`."""


class Holding(Model):
    replicas: Unsigned = Field(default=0, description="Those of the replicas that are asked for.")
    rollouts: Unsigned = Field(default=0, description="Those of surges, canaries and pods that are stopping.")
    draft_pool: Unsigned = Field(default=0, description="Those of draft workers.")
    training: Unsigned = Field(default=0, description="Those of trainers, and of extra replicas for a draft's trial.")
    below_peak: Unsigned = Field(default=0, description="The further ones that a fleet held at its peak would have.")

    @property
    def total(self) -> float:
        return self.replicas + self.rollouts + self.draft_pool + self.training


class Window(Model):
    seconds: Unsigned = Field(default=0, description="Its length so far.")
    capacity: Unsigned = Field(default=0, description="The device-seconds that the engines held.")
    busy: Unsigned = Field(default=0, description="Those in which they worked.")
    saved: Figure = Field(default=0, description="The further ones that plain decoding would have needed.")


class Meter(Model):
    holding: Holding = Field(default=Holding(), description="The devices in use.")
    serving: bool = Field(default=False, description="Whether there was traffic.")
    window: Window = Field(default=Window(), description="The minutes over which headroom is being judged.")
    peak_time: datetime | None = Field(default=None, description="When the fleet was last at its peak.")
    shape: str = Field(default="", description="A digest of the target and the devices that the peak is for.")
    models: str = Field(default="", description="A digest of the models that draftMemory is for.")


class Savings(Model):
    estimated: bool = Field(default=True, description="Savings are estimates: no plain fleet ran beside this.")
    since: datetime = Field(description="When counting began.")
    until: datetime = Field(description="What has been counted. Without traffic, it moves once an hour.")
    device_hours: Figure = Field(default=0, description="Saved against plain decoding. A loss is negative.")
    money: Figure | None = Field(default=None, description="What those hours are worth. Only avoided is money back.")
    draft: Amount = Field(default=Amount(), description="The draft's part of that, less its pool's devices.")
    lookup: Amount = Field(default=Amount(), description="Lookup's part.")
    learning: Amount = Field(default=Amount(), description="The part of learned drafts, less training's devices.")
    avoided: Amount = Field(
        default=Amount(),
        description="The part for which plain decoding would have needed more devices, less draftPool and training.",
    )
    headroom: Amount = Field(default=Amount(), description="The rest: time freed on devices that ran anyway.")
    against_peak: Amount = Field(
        default=Amount(), description="Saved against a fleet held at its peak. Do not add it to deviceHours."
    )
    peak_devices: Unsigned = Field(default=0, description="That peak: the most that replicas have held lately.")
    used: Amount = Field(default=Amount(), description="What all its pods have held, busy or not.")
    rollouts: Amount = Field(default=Amount(), description="The part of used for surges, canaries and stopping pods.")
    draft_pool: Amount = Field(default=Amount(), description="The part of used for draft workers.")
    training: Amount = Field(default=Amount(), description="The part of used for trainers and trials' replicas.")
    unmeasured_hours: Unsigned = Field(default=0, description="Device-hours in which speculation was not counted.")
    hourly_price: Unsigned | None = Field(default=None, description="The price in force.")
    draft_memory: DraftMemory | None = Field(default=None, description="Whether the draft earns its memory.")
    period_seconds: int = Field(default=60, ge=60, le=86400, description="A period's length. It grows up to a day.")
    history: list[PeriodLine] = Field(
        default_factory=list,
        description=f"The last {KEPT_PERIODS} periods, oldest first, each as name=value pairs: its start, its cost, and"
        " unless they are 0, the device-hours used and those saved by draft, lookup, learning and againstPeak.",
    )
    meter: Meter = Field(default=Meter(), description="What the operator counts on from. It may change in any release.")

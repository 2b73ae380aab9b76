"""A resource's savings as words and tables, for the terminal and for the page."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime

from specfleet_api.savings import Amount, DraftMemory, MemoryVerdict, Savings
from specfleet_cli.top.source import Resource

_DIGITS = 4
"""The significant digits of the hours used. All figures have the same decimals, so that they can be added."""
_MOST_DECIMALS = 6
_LATE_S = 2 * 3600
"""An operator counts at least once an hour while pods run."""
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[str]
    is_part: bool = False
    """Whether it breaks down the total above it, and so is indented."""


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Content:
    """Without sections, `summary` says why there is nothing to show."""

    title: str
    summary: str
    columns: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Formatter:
    """Writes one report's hours and money."""

    def __init__(self, savings: Savings) -> None:
        self._hour_decimals = _decimals(savings.used.device_hours, least=1)
        self._money_decimals = _decimals(savings.used.money or 0, least=2)
        self.priced = savings.hourly_price is not None

    def hours(self, hours: float) -> str:
        return f"{hours:z,.{self._hour_decimals}f}"

    def money(self, money: float | None) -> str:
        return "-" if money is None else f"{money:z,.{self._money_decimals}f}"

    def row(self, label: str, amount: Amount, *, is_part: bool = False) -> Row:
        money = [self.money(amount.money)] if self.priced else []
        return Row(label, [self.hours(amount.device_hours), *money], is_part)


def describe(resource: Resource, now: datetime) -> Content:
    title = f"{resource.metadata.namespace}/{resource.metadata.name}: estimated savings"
    savings = resource.status.savings
    if savings is None:
        why = (
            "Nothing has been counted yet. Counting begins when a pod has a node. If one has, check that the operator"
            " is running, and that it and its CRD are up to date."
        )
        return Content(title, why)
    if not savings.used.device_hours:
        return Content(title, f"No device-hours have been counted yet. Counting began at {_time(savings.since)}.")
    form = Formatter(savings)
    price = "" if savings.hourly_price is None else f" The price is now {_price(savings.hourly_price)} a device-hour."
    sections = [_used(savings, form), _against_plain(savings, form), _money_back(savings, form), _peak(savings, form)]
    if savings.draft_memory:
        sections.append(_memory(savings.draft_memory, form))
    return Content(
        title,
        f"From {_time(savings.since)} to {_time(savings.until)}. A device is one GPU, or one replica on CPUs.{price}",
        columns=["Device-hours", "Money"] if form.priced else ["Device-hours"],
        sections=sections,
        notes=_notes(savings, form, now),
    )


def _used(savings: Savings, form: Formatter) -> Section:
    extras = {
        "Surges, canaries and stopping pods": savings.rollouts,
        "Draft pool": savings.draft_pool,
        "Training and trials": savings.training,
    }
    replicas = Amount.model_construct(
        device_hours=savings.used.device_hours - sum(each.device_hours for each in extras.values()),
        money=(savings.used.money or 0) - sum(each.money or 0 for each in extras.values()),
    )
    parts = {label: amount for label, amount in extras.items() if amount.device_hours}
    rows = [form.row("Used", savings.used)]
    if parts:
        rows += [form.row(label, amount, is_part=True) for label, amount in ({"Replicas": replicas} | parts).items()]
    return Section("What it used", "Every hour in which a pod held a device, busy or idle.", rows)


def _against_plain(savings: Savings, form: Formatter) -> Section:
    return Section(
        "Saved against plain decoding (estimate)",
        "The further time that the same replies would have taken without speculation. The draft pool's devices are"
        " charged to the draft, and training's to learning. A loss is negative.",
        [
            form.row("Saved", Amount(device_hours=savings.device_hours, money=savings.money)),
            form.row("By the draft", savings.draft, is_part=True),
            form.row("By lookup", savings.lookup, is_part=True),
            form.row("By learning", savings.learning, is_part=True),
        ],
    )


def _money_back(savings: Savings, form: Formatter) -> Section:
    return Section(
        "Is that saving money back? (estimate)",
        "Money back is the time saved against plain decoding that would not have fitted on the replicas that ran. It is"
        " an upper bound, since plain decoding could have run larger batches, with slower replies. Headroom made"
        " replies faster and left room for more, and lowers no bill until you run fewer replicas."
        " Time that speculation lost is taken off it, so it can be negative.",
        [form.row("Money back, at most", savings.avoided), form.row("Headroom", savings.headroom)],
    )


def _peak(savings: Savings, form: Formatter) -> Section:
    devices = f"{savings.peak_devices:,.0f} device{'' if savings.peak_devices == 1 else 's'}"
    return Section(
        "Saved against a fleet held at its peak (estimate)",
        f"What scaling down gave back, against the most that replicas had held in the 30 days before: now {devices}."
        " It is money only if the freed devices were released or used. It is a separate comparison, so do not add it"
        " to the saving against plain decoding.",
        [form.row("Saved by scaling", savings.against_peak)],
    )


def _memory(memory: DraftMemory, form: Formatter) -> Section:
    room = f"It takes {memory.kv_share:.0%} of the room for KV"
    verb = "saved" if memory.saved_hours >= 0 else "lost"
    saved = f"{verb} {form.hours(abs(memory.saved_hours))} device-hours, learning included"
    cost = "which requests have not been short of"
    if memory.cost_hours:
        cost = f"which cost {form.hours(memory.cost_hours)} device-hours while requests were short of it"
    texts = {
        MemoryVerdict.UNKNOWN: f"Not known yet: there has been too little traffic. {room}.",
        MemoryVerdict.EARNS: f"Yes. {room}, {cost}. It has {saved}.",
        MemoryVerdict.DOES_NOT_EARN: f"No. {room}, {cost}. It has {saved}. Try a smaller one, or none.",
    }
    return Section("Does the draft earn its memory? (estimate)", texts[memory.verdict])


def _notes(savings: Savings, form: Formatter, now: datetime) -> list[str]:
    notes = [
        "Savings are estimated from each engine's own timings. No plain fleet ran beside this one. Rounded parts may"
        " miss their total by a last digit."
    ]
    if savings.unmeasured_hours > _NOTABLE_SHARE * savings.used.device_hours:
        notes.append(
            f"For {form.hours(savings.unmeasured_hours)} device-hours, speculation was not measured and gets no credit:"
            " the operator was away, or a pod had just started or did not report."
        )
    if savings.meter.holding.total and (now - savings.until).total_seconds() > _LATE_S:
        notes.append(f"Nothing has been counted since {_time(savings.until)}. Check that the operator is running.")
    if not form.priced:
        notes.append("Set spec.cost.hourlyPrice to see money. The first price also values the hours so far.")
    return notes


def _decimals(figure: float, *, least: int) -> int:
    wanted = _DIGITS - 1 - math.floor(math.log10(figure)) if figure > 0 else least
    return min(max(wanted, least), _MOST_DECIMALS)


def _price(price: float) -> str:
    return f"{price:,.2f}" if round(price, 2) == price else f"{price:,.10g}"


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"

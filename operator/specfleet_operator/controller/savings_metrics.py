"""The operator's metrics of what each resource has used and saved."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from specfleet_api.savings import MemoryVerdict, Savings
from specfleet_operator.status.savings.ledger import advance

_FIGURES = {
    "used": ("used", "that the resource's pods have held"),
    "avoided": ("avoided", "that plain decoding would have needed more devices for, by estimate"),
    "headroom": ("headroom", "that speculation has freed on devices that ran anyway, by estimate"),
    "against_peak": ("saved_against_peak", "saved against a fleet held at its peak, by estimate"),
}
"""By the field of `Savings`: the metric's stem, and the end of its description."""
_SOURCES = ("draft", "lookup", "learning")
_UNITS = {"device_hours": "Device-hours", "money": "The price of the hours"}


def savings_metrics(
    resources: Iterable[tuple[Sequence[str], Savings]], label_names: Sequence[str], now: float
) -> Iterator[Metric]:
    """They are gauges, since a loss lowers them. A quiet resource's status lags, so each is counted on to `now`."""
    current = [(labels, advance(savings, now)) for labels, savings in resources]

    def gauge(name: str, text: str, *more: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"specfleet_deployment_{name}", text, labels=[*label_names, *more])

    for unit, subject in _UNITS.items():
        for field, (stem, text) in _FIGURES.items():
            family = gauge(f"{stem}_{unit}", f"{subject} {text}.")
            for labels, savings in current:
                _add(family, labels, getattr(getattr(savings, field), unit))
            yield family
        family = gauge(f"saved_{unit}", f"{subject} saved against plain decoding, by estimate.", "source")
        for labels, savings in current:
            for source in _SOURCES:
                _add(family, [*labels, source], getattr(getattr(savings, source), unit))
        yield family

    family = gauge("draft_earns_memory", "1 if the draft saves more than its memory costs, by estimate, and else 0.")
    for labels, savings in current:
        memory = savings.draft_memory
        if memory and memory.verdict is not MemoryVerdict.UNKNOWN:
            family.add_metric(labels, memory.verdict is MemoryVerdict.EARNS)
    yield family


def _add(family: GaugeMetricFamily, labels: Sequence[str], value: float | None) -> None:
    if value is not None:
        family.add_metric(labels, value)

"""Keeps a bounded history. Its periods start at a minute, and are merged as it grows, until each is a day in UTC."""

from collections.abc import Mapping

from specfleet_api.savings import KEPT_PERIODS, Period, Savings
from specfleet_operator.status.savings.figures import moment, rounded

_LENGTHS_S = (60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400)
"""Each divides the next."""


def extend(savings: Savings, figures: Mapping[str, float], start_s: float, end_s: float) -> tuple[int, list[Period]]:
    """Spreads `figures`, by the fields of `Period`, evenly over a time. Returns the periods' length, and them."""
    first_s = min([start_s, *(period.start.timestamp() for period in savings.history)])
    fitting = (each for each in _LENGTHS_S if end_s // each - first_s // each < KEPT_PERIODS)
    length_s = max(savings.period_seconds, next(fitting, _LENGTHS_S[-1]))
    last = int(end_s // length_s)

    periods: dict[int, Period] = {}
    for period in savings.history:
        index = int(period.start.timestamp() // length_s)
        if index in periods:
            periods[index] = _plus(periods[index], period.model_dump(exclude={"start"}, exclude_none=True))
        elif last - KEPT_PERIODS < index <= last:
            periods[index] = period.model_copy(update={"start": moment(index * length_s)})
    for index in range(max(int(start_s // length_s), last - KEPT_PERIODS + 1), last + 1):
        overlap_s = min(end_s, (index + 1) * length_s) - max(start_s, index * length_s)
        share = overlap_s / (end_s - start_s) if end_s > start_s else 1
        if share > 0:
            period = periods.get(index) or Period(start=moment(index * length_s))
            periods[index] = _plus(period, {name: share * figure for name, figure in figures.items()})
    return length_s, [periods[index] for index in sorted(periods)]


def _plus(period: Period, figures: Mapping[str, float]) -> Period:
    sums = {name: rounded((getattr(period, name) or 0) + figure) for name, figure in figures.items()}
    return period.model_copy(update=sums)

"""Plots a resource's history. Each bar is a mean over its period, so that one which has just begun looks no smaller."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, timedelta

import numpy as np
from matplotlib.figure import Figure

from specfleet_api.savings import Savings
from specfleet_cli.bench.plot import style, to_svg

_SERIES = {
    "used": ("Used", "#0072b2"),
    "against_peak": ("Saved against the peak", "#b8c4ce"),
    "draft": ("Draft", "#009e73"),
    "lookup": ("Lookup", "#e69f00"),
    "learning": ("Learning", "#cc79a7"),
}
"""By the field of a `Period`: its label, and a colour that colour-blind readers can tell from the others."""
_TICKS = 5
_HOUR = timedelta(hours=1)


def plots(savings: Savings) -> dict[str, str]:
    """Each plot as an `<svg>` element, by its caption."""
    if not savings.history:
        return {}
    return {
        "Devices in use": _stacked_bars(savings, ("used", "against_peak")),
        "Device time saved against plain decoding (estimate)": _stacked_bars(savings, ("draft", "lookup", "learning")),
    }


def _stacked_bars(savings: Savings, fields: Sequence[str]) -> str:
    """Gains are stacked above the axis, and losses below it."""
    length = timedelta(seconds=savings.period_seconds)
    starts = [period.start.astimezone(UTC) for period in savings.history]
    places = [(start - starts[0]) / length for start in starts]
    every = math.ceil(len(places) / _TICKS)
    with style(fields[0]):
        figure = Figure(figsize=(4.8, 3), layout="constrained")
        axes = figure.subplots()
        above = np.zeros(len(places))
        below = np.zeros(len(places))
        for name, means in _mean_devices(savings, fields).items():
            label, colour = _SERIES[name]
            heights = np.array(means)
            bottoms = np.where(heights < 0, below, above)
            axes.bar(places, heights, bottom=bottoms, label=label, color=colour)
            above += np.maximum(heights, 0)
            below += np.minimum(heights, 0)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(ylabel="Devices, on average", xlabel="Day (UTC)" if length.days else "Time (UTC)")
        axes.set_ylim(1.1 * below.min(), 1.05 * above.max() or 1)
        form = "%b %d" if length.days else "%b %d\n%H:%M"
        axes.set_xticks(places[::every], [f"{start:{form}}" for start in starts[::every]])
        axes.set_xlim(-0.7, max(places[-1], _TICKS) + 0.7)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper center", ncols=len(fields), frameon=False)
        return to_svg(figure)


def _mean_devices(savings: Savings, fields: Sequence[str]) -> Mapping[str, list[float]]:
    length = timedelta(seconds=savings.period_seconds)
    counted = (min(each.start + length, savings.until) - max(each.start, savings.since) for each in savings.history)
    hours = [max(time, timedelta(seconds=10)) / _HOUR for time in counted]  # a pass's counts cover several seconds
    return {
        name: [getattr(period, name) / each for period, each in zip(savings.history, hours, strict=True)]
        for name in fields
    }

"""Draws the learning curve."""

import math
from itertools import groupby

from matplotlib.figure import Figure

from benchmarks.learning.fleet import History
from specfleet_cli.bench.plot import style, to_svg

_SHADES = {"Training": "#fde9cf", "Trial": "#dcecf9"}
_SMOOTHING = 6
"""The polls, five seconds apart, that one point covers."""


def learning_curve(history: History) -> str:
    """The acceptance rate and the speed-up that the status showed, over the phases."""
    moments = history.moments
    with style("learning"):
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        panels = figure.subplots(2, 1, sharex=True)
        for axes, name, label in zip(panels, ("acceptance", "speedup"), ("Acceptance", "Speed-up"), strict=True):
            for phase, run in groupby(moments, key=lambda moment: moment.phase):
                minutes = [moment.seconds / 60 for moment in run]
                if phase in _SHADES:
                    axes.axvspan(minutes[0], minutes[-1], color=_SHADES[phase], linewidth=0)
                if axes is panels[0] and minutes[-1] - minutes[0] > moments[-1].seconds / 60 / 12:
                    middle = (minutes[0] + minutes[-1]) / 2
                    axes.text(middle, 1.03, phase, ha="center", fontsize=9, transform=axes.get_xaxis_transform())
            for version, run in groupby(moments, key=lambda moment: moment.version):
                known = [(each.seconds / 60, getattr(each, name)) for each in run if getattr(each, name) is not None]
                chunks = [known[start : start + _SMOOTHING] for start in range(0, len(known), _SMOOTHING)]
                x, y = ([math.fsum(point[axis] for point in chunk) / len(chunk) for chunk in chunks] for axis in (0, 1))
                axes.plot(x, y, marker=".", label=f"version {version}" if version else "stock draft")
            axes.set_ylabel(label)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        panels[0].legend(frameon=False, fontsize=9)
        panels[1].set_xlabel("Minutes after kubectl apply")
        return to_svg(figure)

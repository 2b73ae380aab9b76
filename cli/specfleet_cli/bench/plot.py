"""Plots as SVG, for a file of their own or for a page."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import matplotlib
from matplotlib.figure import Figure

Points = Sequence[tuple[float, float | None]]
"""(x, y). An unknown y leaves a gap."""


def line_plot(
    series: Mapping[str, Points],
    *,
    title: str,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    baseline: float | None = None,
) -> str:
    """Draws a line for each series, as an `<svg>` element that is also a whole SVG file.

    `baseline` adds a dashed horizontal line, such as at 1x.
    """
    with style(title):
        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.subplots()
        lines = [
            axes.plot([x for x, _ in points], [math.nan if y is None else y for _, y in points], marker="o")[0]
            for points in series.values()
        ]
        if baseline is not None:
            axes.axhline(baseline, color="grey", linestyle="--", linewidth=1)
        if log_x:
            axes.set_xscale("log")
            axes.minorticks_off()
        ticks = sorted({x for points in series.values() for x, _ in points})
        if log_x or len(ticks) <= 10:
            axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
        axes.set(title=title, xlabel=x_label, ylabel=y_label, ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if len(series) > 1:
            axes.legend(lines, list(series), frameon=False)
        return to_svg(figure)


def bar_plots(labels: Sequence[str], panels: Mapping[str, Sequence[float]]) -> str:
    """Draws one bar chart for each panel, side by side in one SVG, each with a bar for every label."""
    with style("bars"):
        figure = Figure(figsize=(1.6 + 2.1 * len(panels), 0.9 + 0.25 * len(labels)), layout="constrained")
        (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            axes.bar_label(axes.barh(labels, values), fmt="%.1f", padding=2, fontsize=8)
            axes.set_title(title, fontsize=10)
            axes.set_xticks([])
            axes.margins(x=0.25, y=0.02)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].invert_yaxis()
        return to_svg(figure)


def style(salt: str) -> AbstractContextManager[None]:
    """Keeps labels as literal text, with no math parsing. The fixed salt makes the same data give the same file."""
    return matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": salt})


def to_svg(figure: Figure) -> str:
    """Serialises a figure without the XML prolog, so that it can be embedded in HTML."""
    out = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = out.getvalue()
    return svg[svg.index("<svg") :]

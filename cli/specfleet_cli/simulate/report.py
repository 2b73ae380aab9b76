"""Comparisons as a table, a plot and plain data."""

import io
from collections.abc import Mapping
from dataclasses import asdict

import matplotlib
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from specfleet_cli.simulate.compare import Comparison
from specfleet_cli.simulate.fleet import SAMPLE_S


def table(name: str, comparison: Comparison) -> Table:
    ours = comparison.results[0]
    rows = Table(title=f"{name}: {comparison.scenario.title} (simulated)", title_justify="left", box=box.SIMPLE_HEAD)
    rows.add_column("Policy", no_wrap=True)
    for header in ("Within SLO", "Replica-hours", "At our attainment"):
        rows.add_column(header, justify="right")
    rows.add_column("Tuning")
    for result in comparison.results:
        hours = result.equal_hours
        equal = "attains less" if hours is None else f"{hours:,.1f} ({hours / ours.replica_hours:.2f}x)"
        rows.add_row(result.policy, f"{result.attainment:.2%}", f"{result.replica_hours:,.1f}", equal, result.tuning)
    return rows


def data(comparison: Comparison) -> dict[str, object]:
    """What `--json` saves of one scenario."""
    return {
        "title": comparison.scenario.title,
        "sample_s": SAMPLE_S,
        "results": [asdict(result) for result in comparison.results],
        "decisions": [{"time_s": time, **asdict(change)} for time, change in comparison.decisions],
    }


def plot(comparisons: Mapping[str, Comparison], kind: str) -> bytes:
    """A column for each scenario. `kind` is a format of matplotlib's, such as svg."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "simulate", "font.size": 9}):
        figure = Figure(figsize=(max(6, 3.6 * len(comparisons)), 7), layout="constrained")
        grid = figure.subplots(4, len(comparisons), sharex="col", squeeze=False, height_ratios=(2, 4, 3, 2))
        for (name, comparison), column in zip(comparisons.items(), grid.T, strict=True):
            load, replicas, attained, depth = column
            scenario = comparison.scenario
            unit = "hours" if scenario.seconds > 7200 else "minutes"
            unit_s = 3600 if unit == "hours" else 60
            seconds = [SAMPLE_S * index for index in range(len(comparison.results[0].replicas))]
            times = [second / unit_s for second in seconds]
            load.plot(times, [*map(scenario.rate, seconds)], color="grey")
            for order, result in enumerate(comparison.results):
                replicas.plot(times, result.replicas, label=result.policy, zorder=5 - order)
                attained.plot(times, [100 * share for share in result.attained], zorder=5 - order)
            depth.plot([time / unit_s for time, _ in comparison.k_history], [k for _, k in comparison.k_history])
            load.set_title(name)
            depth.set_xlabel(unit)
            for axes in column:
                axes.set_ylim(0, max(1, axes.get_ylim()[1]) * 1.05)
                axes.spines[["top", "right"]].set_visible(False)
                axes.grid(alpha=0.25)
        for axes, label in zip(grid[:, 0], ("Requests/s", "Replicas", "Within SLO, %", "Operator's K"), strict=True):
            axes.set_ylabel(label)
        figure.suptitle("Simulated fleets")
        figure.legend(*grid[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        out = io.BytesIO()
        figure.savefig(out, format=kind, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return out.getvalue()

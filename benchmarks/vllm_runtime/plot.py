"""Draws the trace: time per token by phase and setting, and the K that our plugin chose."""

from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.vllm_runtime.results import PhaseRun, mean_over_requests
from benchmarks.vllm_runtime.settings import OURS, PLAIN
from benchmarks.vllm_runtime.traffic import Phase
from specfleet_cli.bench.plot import style, to_svg

_FIXED_COLOURS = ("#fdd0a2", "#fdae6b", "#f16913", "#a63603")
_COLOURS = {OURS: "tab:blue", PLAIN.name: "tab:gray"}
_TABLE_COLOUR = "tab:green"


def trace_plot(phases: list[Phase], traces: dict[str, list[PhaseRun]]) -> str:
    """Draws a group of bars for each phase and one for the whole trace, above our mean K in each phase."""
    with style("trace"):
        figure = Figure(figsize=(8, 4.4), layout="constrained")
        times, depths = figure.subplots(2, 1, sharex=True, height_ratios=(3.4, 1))
        width = 0.84 / len(traces)
        fixed = [name for name in traces if name.startswith("K = ")]
        colours = _COLOURS | {name: _FIXED_COLOURS[place % len(_FIXED_COLOURS)] for place, name in enumerate(fixed)}
        for place, (name, runs) in enumerate(traces.items()):
            values_ms = [1000 * fmean(run.tpots_s) for run in runs] + [1000 * mean_over_requests(runs)]
            centres = [group + (place - (len(traces) - 1) / 2) * width for group in range(len(values_ms))]
            times.bar(centres, values_ms, width, label=name, color=colours.get(name, _TABLE_COLOUR))
        times.set_ylabel("Mean ms per output token")
        ks = [run.mean_k or 0 for run in traces[OURS]]
        depths.bar_label(depths.bar(range(len(ks)), ks, 0.84, color=_COLOURS[OURS]), fmt="%.1f", padding=2, fontsize=9)
        depths.set(ylabel="Our K", ylim=(0, 1.45 * max(1, *ks)), yticks=[])
        labels = [phase.label.replace(", ", ",\n") + f" ({phase.requests})" for phase in phases]
        depths.set_xticks(range(len(phases) + 1), [*labels, "Whole trace,\nover requests"], fontsize=9)
        for axes in (times, depths):
            axes.axvline(len(phases) - 0.5, color="grey", linestyle="--", linewidth=1)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_axisbelow(True)
        times.grid(axis="y", alpha=0.25)
        figure.legend(loc="outside upper center", ncols=len(traces), frameon=False, fontsize=9, columnspacing=1.2)
        return to_svg(figure)

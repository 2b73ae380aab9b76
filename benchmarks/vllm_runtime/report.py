"""Writes the report in Markdown, and its plot."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

from benchmarks.figures import markdown_table, spread
from benchmarks.vllm_runtime.plot import trace_plot
from benchmarks.vllm_runtime.results import (
    MAX_TRACE_RATIO,
    MIN_RATIOS,
    Cell,
    PhaseRun,
    Results,
    best_in_each_phase,
    mean_over_phases,
    mean_over_requests,
)
from benchmarks.vllm_runtime.settings import OURS, PLAIN, Draft
from benchmarks.vllm_runtime.traffic import Phase

PLOT = "vllm-trace.svg"
_TITLES = {Draft.GOOD: "Good draft", Draft.RANDOM: "Random draft", Draft.NONE: "Draft unloaded"}
_DISTURBED_CORES = 0.1


def write(results: Results, out: Path) -> str:
    """Writes report.md, and the plot if our trace is there, into `out`. Returns the report's text."""
    blocks = ["## Under vLLM", " ".join(f"{name}: {value}." for name, value in results.setup.items())]
    blocks += _loads(results)
    traces = dict(sorted(results.traces().items(), key=lambda item: _rank(item[0])))
    if traces:
        phases = [Phase.parse(text) for text in results.trace]
        blocks += _trace(results, phases, traces)
        (out / PLOT).write_text(trace_plot(phases, traces))
    blocks += _details(results, traces)
    text = "\n\n".join(blocks) + "\n"
    (out / "report.md").write_text(text)
    return text


def _loads(results: Results) -> Iterator[str]:
    loads = sorted({pair.cell.load for pair in results.pairs})
    if not loads:
        return
    yield "### At a steady load"
    yield (
        "This is our throughput over that of the best stock setting, which is named, in greedy decoding of code and"
        " chat. Each figure is the median of alternating pairs, with their range. Only whole decoding steps of the"
        " full batch are timed, so prefill is left out."
    )
    rows = ([load, *(_ratio(results, Cell(draft, load)) for draft in _TITLES)] for load in loads)
    yield markdown_table(["Requests at once", *_TITLES.values()], rows)


def _ratio(results: Results, cell: Cell) -> str:
    baseline = results.best_baseline(cell)
    return f"{spread(results.ratios(cell)[baseline], unit='x')}, {baseline}" if baseline else ""


def _trace(results: Results, phases: list[Phase], traces: dict[str, list[PhaseRun]]) -> Iterator[str]:
    stock = {name: runs for name, runs in traces.items() if name != OURS}
    best = min(stock, key=lambda name: mean_over_requests(stock[name]))
    ratios = results.trace_ratios(best)
    yield "### As the traffic changes"
    yield (
        f"Every setting played the same {sum(phase.requests for phase in phases)} requests, each for"
        f" {results.workload['tokens']} greedy tokens after a cached prompt, taking turns with ours in each phase. Its"
        " time in a phase is our median run's, times its median ratio to ours over its plays. Code suits the"
        " draft, and translation from English does not. Our mean time per output token over all requests was"
        f" **{_change(traces[OURS], stock[best])}** than that of the best stock setting ({best}). Play by play,"
        f" ours took {min(ratios):.2f} to {max(ratios):.2f} of that setting's time. Another mix of phases gives another"
        " figure."
    )
    yield f"![Time per output token in each phase of the trace, and the K that the plugin chose]({PLOT})"
    header = ["ms per output token", *(f"{phase.label} ({phase.requests})" for phase in phases)]
    header += ["Mean over requests", "Ours is", "Mean over phases", "Plays"]
    rows = []
    for name, runs in (traces | {"Each phase's best, with hindsight": best_in_each_phase(stock.values())}).items():
        times = [_ms(fmean(run.tpots_s)) for run in runs]
        change = "" if name == OURS else _change(traces[OURS], runs)
        plays = len(results.plays[name]) if name in stock else ""
        rows.append([name, *times, _ms(mean_over_requests(runs)), change, _ms(mean_over_phases(runs)), plays])
    rows.append(["Our mean K", *(_number(run.mean_k) for run in traces[OURS]), "", "", "", ""])
    yield markdown_table(header, rows)
    if results.table:
        yield "vLLM's table of K by batch size held the fixed K that was fastest in this trace at each of its loads."
        yield markdown_table(["Batch size", "K"], ([f"{fewest} to {most}", k] for fewest, most, k in results.table))


def _details(results: Results, traces: dict[str, list[PhaseRun]]) -> Iterator[str]:
    """Yields what is for whoever ran the benchmark, and not for the manual."""
    yield "## Details"
    yield "\n".join(f"- {line}" for line in _verdicts(results, traces)) or "Nothing has been measured."
    cells = list(dict.fromkeys(each.cell for each in results.screenings))
    names = sorted({each.setting for each in results.screenings}, key=_rank)
    if cells:
        yield "The screening's tokens a second follow. An empty place is a setting that was not run."
        rows = [[_label(cell), *(_number(results.screened(cell).get(name)) for name in names)] for cell in cells]
        yield markdown_table(["Screening", *names], rows)
    rows = [
        [_label(cell), baseline, " ".join(f"{ratio:.2f}" for ratio in ratios)]
        for cell in dict.fromkeys(pair.cell for pair in results.pairs)
        for baseline, ratios in results.ratios(cell).items()
    ]
    if rows:
        yield markdown_table(["Pairs", "Against", "Ratios"], rows)
    if traces:
        rows = [[name, *(_number(run.tokens_per_step) for run in runs)] for name, runs in traces.items()]
        yield markdown_table(["Tokens a step", *results.trace], rows)


def _verdicts(results: Results, traces: dict[str, list[PhaseRun]]) -> Iterator[str]:
    for cell in dict.fromkeys(pair.cell for pair in results.pairs):
        ratios = min(results.ratios(cell).values(), key=median)
        verdict = "meets" if median(ratios) >= MIN_RATIOS[cell.draft] else "**misses**"
        yield f"{_label(cell)}: {median(ratios):.3f} over {len(ratios)} pairs {verdict} {MIN_RATIOS[cell.draft]}."
    stock = {name: runs for name, runs in traces.items() if name != OURS}
    if stock:
        share = mean_over_requests(traces[OURS]) / min(map(mean_over_requests, stock.values()))
        verdict = "meets" if share <= MAX_TRACE_RATIO else "**misses**"
        yield f"Trace: {share:.3f} of the time of the best of {len(stock)} stock settings {verdict} {MAX_TRACE_RATIO}."
    if {OURS, PLAIN.name} <= traces.keys():
        same = [
            ours == plain
            for our_run, plain_run in zip(traces[OURS], traces[PLAIN.name], strict=True)
            for ours, plain in zip(our_run.texts, plain_run.texts, strict=True)
        ]
        yield f"{sum(same)} of our {len(same)} replies in the trace were the same as plain vLLM's."
    others = list(results.other_cores())
    if disturbed := sum(cores > _DISTURBED_CORES for cores in others):
        yield f"**Other processes took over {_DISTURBED_CORES} cores in {disturbed} of {len(others)} runs.**"


def _change(ours: list[PhaseRun], theirs: list[PhaseRun]) -> str:
    share = mean_over_requests(ours) / mean_over_requests(theirs)
    return f"{abs(1 - share):.1%} {'lower' if share <= 1 else 'higher'}"


def _rank(name: str) -> tuple[bool, int, str]:
    """Orders plain decoding first, then the fixed Ks, then the table, and ours last."""
    return name == OURS, 0 if name == PLAIN.name else len(name), name


def _label(cell: Cell) -> str:
    return f"{_TITLES[cell.draft]}, {cell.load} at once"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.0f}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"

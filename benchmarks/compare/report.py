"""Prints the report from the saved figures of one or more sections, and writes it and its plot to a folder."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.compare.goals import GOALS, Goal, figures
from benchmarks.compare.ratios import Series, paired, series, spread
from benchmarks.compare.results import ADAPTIVE, FIXED, PLAIN, RANDOM, SCREENING, Run, Section
from benchmarks.compare.weights import GGUF_TYPES
from benchmarks.figures import markdown_table
from specfleet_cli.bench.plot import line_plot

PLOT = "load.svg"
_SPECULATING = (FIXED, ADAPTIVE, FIXED + RANDOM, ADAPTIVE + RANDOM)
_LEGEND = (
    "Each figure is the median of the rounds, with its range, and each ratio is taken within a round. A setting with"
    " only one round, or only a screening, was beaten there and was not repeated."
)


def write(sections: Sequence[Section], out: Path) -> str:
    """Writes report.md, and the plot if there is a load section, into `out`. Returns the report's text."""
    sections = sorted(sections, key=lambda section: [*GOALS].index(section.name))
    blocks = [f"**{section.name}: {warning}**" for section in sections for warning in _warnings(section)]
    goals = [goal for section in sections for goal in GOALS[section.name](section)]
    blocks += [
        markdown_table(["Measure", "Result", "Rounds", "Must reach", "Aim", "Met"], map(_goal_row, goals)),
        _LEGEND,
    ]
    for section in sections:
        blocks += {"load": _load, "crowd": _crowd}.get(section.name, _single)(section)
        if section.name == "load":
            (out / PLOT).write_text(_plot(section))
    text = "\n\n".join([*blocks, "## Set-up", _setup(sections)]) + "\n"
    (out / "report.md").write_text(text)
    return text


def _warnings(section: Section) -> Iterator[str]:
    yield from section.problems
    if not section.finished:
        yield "the section was cut short"
    disturbed = sum(run.disturbed for run in section.runs)
    if disturbed:
        yield f"other processes used the CPU during {disturbed} of {len(section.runs)} runs"


def _goal_row(goal: Goal) -> list[object]:
    must = ("at most " if goal.at_most else "") + goal.style.format(goal.threshold)
    return [goal.measure, _show(goal.values, goal.style), len(goal.values), must, goal.aim, goal.verdict]


def _single(section: Section) -> Iterator[str]:
    """Yields the tables of a section that sends one request at a time."""
    rates = figures(section, "decode_rate")
    ttfts = figures(section, "ttft_s")
    screened = {
        run.contender: f"{run.decode_rate:.1f} tokens/s, {run.ttft_s * 1000:.0f} ms"
        for run in section.runs
        if run.round == SCREENING
    }
    yield "## One request at a time" + (f", {section.name} target" if section.name in GGUF_TYPES else "")
    yield (
        f"At most {section.options['tokens']} new tokens; geometric means of the groups. The screening has shorter"
        f" prompts and at most {section.options['screen_tokens']} new tokens, so it compares only with itself."
    )
    yield markdown_table(
        ["Server", "Tokens/s after the first", "First token, s", "Screening"],
        ([name, _show(rates[name], "{:.1f}"), _show(ttfts[name], "{:.2f}"), screened.get(name, "")] for name in rates),
    )
    plain = section.rounds(PLAIN)
    adaptive = section.rounds(ADAPTIVE)
    rows = []
    for group in dict.fromkeys(reply.group for run in plain.values() for reply in run.replies):
        slow = _group_rates(plain, group)
        fast = _group_rates(adaptive, group)
        rows.append([group or "all", _show(slow, "{:.1f}"), _show(fast, "{:.1f}"), _show(paired(fast, slow))])
    yield markdown_table(["Group", "Plain, tokens/s", "Adaptive, tokens/s", "Speed-up"], rows)
    same = [
        ours.text == theirs.text
        for number in plain.keys() & adaptive.keys()
        for ours, theirs in zip(adaptive[number].replies, plain[number].replies, strict=True)
    ]
    yield f"Greedy adaptive decoding gave the text of plain decoding for {sum(same)} of {len(same)} prompts."


def _group_rates(rounds: Mapping[int, Run], group: str | None) -> Series:
    return series(rounds, lambda run: run.group_rates.get(group, 0))


def _load(section: Section) -> Iterator[str]:
    """Yields the table and the plot of speed-up against load."""
    yield "## Speed-up against load"
    yield f"{_workload(section, 'load_tokens')} The speed-ups are over plain decoding."
    rows = []
    for level in section.options["levels"]:
        plain = figures(section, "throughput", level).get(PLAIN, {})
        rows.append([level, _show(plain, "{:.1f}"), *(_show(_speed_up(section, n, level)) for n in _SPECULATING)])
    yield markdown_table(["Concurrent", "Plain, tokens/s", *(_label(section, name) for name in _SPECULATING)], rows)
    yield f"![Speed-up against load]({PLOT})"


def _crowd(section: Section) -> Iterator[str]:
    """Yields the table of many requests at once."""
    rates = figures(section, "throughput")
    yield f"## {section.options['crowd']} requests at once"
    yield _workload(section, "crowd_tokens")
    yield markdown_table(
        ["Server", "Tokens/s", "Ours against it"],
        (
            [name, _show(values, "{:.1f}"), "" if name == ADAPTIVE else _show(paired(rates.get(ADAPTIVE, {}), values))]
            for name, values in rates.items()
        ),
    )


def _workload(section: Section, tokens: str) -> str:
    return (
        f"Output tokens over the whole run, prefill included, with prompts of at most {section.options['short_tokens']}"
        f" tokens and at most {section.options[tokens]} new ones."
    )


def _speed_up(section: Section, name: str, level: int) -> Series:
    rates = figures(section, "throughput", level)
    return paired(rates.get(name, {}), rates.get(PLAIN, {}))


def _label(section: Section, name: str) -> str:
    return name.replace(FIXED, f"Fixed K = {section.options['k']}").replace(ADAPTIVE, "Adaptive")


def _plot(section: Section) -> str:
    lines = {}
    for name in _SPECULATING:
        results = {level: spread(_speed_up(section, name, level)) for level in section.options["levels"]}
        lines[_label(section, name)] = [(level, result.median if result else None) for level, result in results.items()]
    labels = {"x_label": "Concurrent requests", "y_label": "Throughput over plain decoding"}
    return line_plot(lines, title="Speed-up against load", **labels, log_x=True, baseline=1)


def _setup(sections: Sequence[Section]) -> str:
    """Lists the hardware, versions, models and formats. A fact that sections share appears once."""
    facts: dict[str, None] = {}
    for section in sections:
        options = section.options
        models = f"{options['model']} in bfloat16, with the draft {options['draft']}"
        against_all = section.name in ("single", "crowd")
        if against_all and "llama.cpp" in options["peers"]:
            facts[f"- llama.cpp's formats: {options['gguf_type']} for the target, Q8_0 for the draft"] = None
        if against_all and {"vllm", "transformers"} & set(options["peers"]):
            facts[f"- vLLM's and transformers' format: {options.get('torch_dtype', 'bfloat16')}"] = None
        stated = section.setup | {"Models": models, "Prompts": Path(options["prompts"]).name}
        facts |= dict.fromkeys(f"- {name}: {value}" for name, value in stated.items())
    minutes = ", ".join(f"{section.name} {section.minutes:.0f}" for section in sections)
    return "\n".join([*sorted(facts, key=str.lower), f"- Minutes: {minutes}"])


def _show(values: Series, style: str = "{:.2f}x") -> str:
    result = spread(values)
    return result.show(style) if result else "not measured"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="such as build/bench/*.json")
    parser.add_argument("--out", type=Path, help="by default, the first file's folder")
    args = parser.parse_args()
    out = args.out or args.files[0].parent
    out.mkdir(parents=True, exist_ok=True)
    print(write([*map(Section.read, args.files)], out))


if __name__ == "__main__":
    main()

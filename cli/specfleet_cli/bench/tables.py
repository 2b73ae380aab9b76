"""A report as words and tables, for the terminal and for the page."""

from dataclasses import astuple, dataclass

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from specfleet_cli.bench.client import one_line
from specfleet_cli.bench.report import LevelResult, Report

_UNKNOWN = "-"
"""The cell for a value that was not measured."""
_ERRORS_SHOWN = 5
"""The most causes of failure that are named for one level."""


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, which the terminal and the HTML page each draw in their own way."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def heading(report: Report) -> list[str]:
    """Returns the lines that say what was measured: the model, the server and the workload."""
    options = report.options
    length = f"{'exactly' if options.ignore_eos else 'at most'} {options.max_tokens} tokens out"
    return [
        f"{one_line(options.model)} at {report.url}",
        f"{one_line(report.workload)}; {length}; temperature {options.temperature:g}",
    ]


def tables(report: Report) -> list[Table]:
    throughput = ["Load", "Requests", "Failed", "Tokens/s", "Acceptance", "Accepted/ drafted", "Tokens/ step"]
    latency = ["Load", *(f"{name} p{rank}" for name in ("TTFT", "TPOT") for rank in (50, 95, 99))]
    return [
        Table("Throughput", throughput, [*map(_throughput_row, report.levels)]),
        Table("Time to first token and per output token, in ms", latency, [*map(_latency_row, report.levels)]),
    ]


def notes(report: Report) -> list[str]:
    """Returns the remarks under the tables: failures, short replies, unknown values and an early stop."""
    lines = []
    for level in report.levels:
        errors = list(level.errors.items())
        lines += [f"{level.load}: {count} failed: {error}" for error, count in errors[:_ERRORS_SHOWN]]
        others = sum(count for _, count in errors[_ERRORS_SHOWN:])
        if others:
            lines.append(f"{level.load}: {others} failed for other reasons, which --json lists")
        expected = (level.requests - level.failed) * report.options.max_tokens
        if report.options.ignore_eos and level.output_tokens < expected:
            lines.append(f"{level.load}: replies ended early, with {level.output_tokens} of {expected} tokens")
    if any(_UNKNOWN in row for table in tables(report) for row in table.rows):
        lines.append(f'"{_UNKNOWN}" is unknown: the server does not report it, or there was nothing to measure.')
    if not report.complete:
        lines.append("The run stopped early. These are the levels that finished.")
    return lines


def show(report: Report) -> None:
    """Prints the whole report to the terminal."""
    console = Console(markup=False, emoji=False, highlight=False)

    def say(*lines: str) -> None:
        # A server's text may hold characters that the terminal's encoding lacks.
        printable = "\n".join(lines).encode(console.encoding, "replace").decode(console.encoding)
        console.print(printable, soft_wrap=True)

    say(*heading(report))
    for table in tables(report):
        print_table(table)
    lines = notes(report)
    if lines:
        say("", *lines)


def print_table(table: Table) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    # Folded rather than cut, so that a narrow terminal loses no digit.
    columns = (Column(name.replace(" ", "\n"), justify="right", overflow="fold") for name in table.columns)
    drawn = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in table.rows:
        drawn.add_row(*row)
    console.print(f"\n{table.title}", style="bold")
    console.print(drawn)


def _throughput_row(level: LevelResult) -> list[str]:
    return [
        str(level.load),
        str(level.requests),
        str(level.failed),
        _number(level.tokens_per_s, 1),
        *(_number(value, 2) for value in astuple(level.speculation)),
    ]


def _latency_row(level: LevelResult) -> list[str]:
    seconds = (*astuple(level.ttft_s), *astuple(level.tpot_s))
    return [str(level.load), *(_number(value, 1, scale=1000) for value in seconds)]


def _number(value: float | None, decimals: int, scale: float = 1) -> str:
    return _UNKNOWN if value is None else f"{value * scale:,.{decimals}f}"

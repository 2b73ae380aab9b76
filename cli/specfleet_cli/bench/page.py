"""Renders a report as one self-contained HTML page."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import jinja2

from specfleet_cli.bench import tables
from specfleet_cli.bench.plot import line_plot
from specfleet_cli.bench.report import LevelResult, Percentiles, Report


def fill(template: str, **values: object) -> str:
    """Fills a template, named by its path in `specfleet_cli`. Every value is escaped, unless it is marked `safe`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(values)


def render(report: Report) -> str:
    by_concurrency = {level.load.concurrency: level for level in report.levels if level.load.concurrency}
    by_rate = {level.load.rate_per_s: level for level in report.levels if level.load.rate_per_s}
    return fill(
        "bench/page.html.jinja",
        heading=tables.heading(report),
        started_at=report.started_at,
        notes=tables.notes(report),
        tables=tables.tables(report),
        plots=[
            *_plots(list(by_concurrency.items()), "Requests at once"),
            *_plots(list(by_rate.items()), "Requests per second"),
        ],
    )


def _plots(levels: list[tuple[float, LevelResult]], x_label: str) -> Iterator[str]:
    """Plots each measure against the load, from (x, level) pairs. A plot with no known value is left out."""
    if not levels:
        return
    points = [(x, _figures(level)) for x, level in sorted(levels, key=lambda pair: pair[0])]
    _, first_figures = points[0]
    for (title, unit), names in first_figures.items():
        lines = {name: [(x, figures[title, unit][name]) for x, figures in points] for name in names}
        if any(y is not None for line in lines.values() for _, y in line):
            yield line_plot(lines, title=title, x_label=x_label, y_label=unit, log_x=True)


def _figures(level: LevelResult) -> dict[tuple[str, str], dict[str, float | None]]:
    """For each plot's title and unit, this level's value on each of its lines."""
    stats = level.speculation
    return {
        ("Throughput", "Output tokens/s"): {"tokens/s": level.tokens_per_s},
        ("Time to first token", "ms"): _in_ms(level.ttft_s),
        ("Time per output token", "ms"): _in_ms(level.tpot_s),
        ("Tokens per step", "Tokens"): {"tokens": stats.tokens_per_step},
        ("Draft quality", "Share"): {"acceptance": stats.acceptance, "accepted/drafted": stats.accepted_of_drafted},
    }


def _in_ms(seconds: Percentiles) -> dict[str, float | None]:
    return {name: None if value is None else 1000 * value for name, value in asdict(seconds).items()}

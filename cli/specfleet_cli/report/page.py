"""Renders a report as one self-contained HTML page."""

from datetime import UTC

from specfleet_api.savings import Savings
from specfleet_cli.bench.page import fill
from specfleet_cli.report.content import Content, Formatter
from specfleet_cli.report.plots import plots


def render(content: Content, savings: Savings | None) -> str:
    if savings is None or not content.sections:
        return fill("report/page.html.jinja", content=content, headlines={}, plots={}, history=[])
    form = Formatter(savings)
    amounts = {
        "Used": savings.used,
        "Speculation: money back, at most (estimate)": savings.avoided,
        "Speculation: headroom (estimate)": savings.headroom,
        "Scaling: saved against the peak (estimate)": savings.against_peak,
    }
    return fill(
        "report/page.html.jinja",
        content=content,
        headlines={label: form.row(label, amount).cells for label, amount in amounts.items()},
        plots=plots(savings),
        history=_history(savings, form),
    )


def _history(savings: Savings, form: Formatter) -> list[list[str]]:
    """The plots' figures, under a row of titles."""
    rows = [["From (UTC)", "Used", *["Cost"] * form.priced, "Draft", "Lookup", "Learning", "Against the peak"]]
    for period in savings.history:
        saved = (period.draft, period.lookup, period.learning, period.against_peak)
        cost = [form.money(period.cost)] if form.priced else []
        start = f"{period.start.astimezone(UTC):%Y-%m-%d %H:%M}"
        rows.append([start, form.hours(period.used), *cost, *map(form.hours, saved)])
    return rows

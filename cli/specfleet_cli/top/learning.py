"""The view's two sections on learning. Both leave out the resources that do not learn."""

from collections.abc import Sequence

from rich.text import Text

from specfleet_api.status import LearningStatus
from specfleet_cli.top.source import Resource
from specfleet_cli.top.table import UNKNOWN, name_titles, names, number, plain, section

_BAR_COLUMNS = 15
"""The length of a full bar. With it, the plot fits a terminal of 80 columns."""


def progress(resources: Sequence[Resource], namespaces: bool) -> list[Text]:
    """A row for each resource: its phase, its version, its tokens towards the next round, and its condition."""
    rows = []
    for resource in resources:
        learning = resource.status.learning
        condition = next((each for each in resource.status.conditions if each.type == "Learning"), None)
        if not (learning or condition):
            continue
        figures = [learning.phase, f"v{learning.version}", _next_round(learning)] if learning else [UNKNOWN] * 3
        if condition is None:
            message = Text(UNKNOWN)
        elif condition.status == "True":
            message = plain(condition.message)
        else:
            message = plain(f"{condition.reason}: {condition.message}", "yellow")
        rows.append([*names(resource, namespaces), *map(Text, figures), message])
    return section([*name_titles(namespaces), "LEARNING", "DRAFT", "TOKENS", "MESSAGE"], rows)


def versions(resources: Sequence[Resource], namespaces: bool) -> list[Text]:
    """Plots acceptance and speed-up by version, newest first. A star marks the version that serves.

    A full bar is an acceptance of 1, or the resource's highest speed-up.
    """
    rows = []
    for resource in resources:
        learning = resource.status.learning
        if not learning:
            continue
        best_speedup = max([1, *(each.speedup or 0 for each in learning.versions)])
        for each in reversed(learning.versions):
            serves = each.version == learning.version
            style = "green" if serves else "dim"
            cells = [
                Text(f"v{each.version}{'*' if serves else ''}"),
                Text(each.outcome),
                Text(number(each.held_out_acceptance, "{:.2f}")),
                _bar(each.acceptance_rate, "{:.2f}", 1, style),
                _bar(each.speedup, "{:.2f}x", best_speedup, style),
            ]
            rows.append([*names(resource, namespaces), *cells])
    return section([*name_titles(namespaces), "DRAFT", "OUTCOME", "HELD-OUT", "ACCEPTANCE", "SPEEDUP"], rows)


def _next_round(learning: LearningStatus) -> str:
    """The new tokens over those that start a round, or alone if no round is planned."""
    return f"{learning.new_tokens}/{learning.round_tokens}" if learning.round_tokens else str(learning.new_tokens)


def _bar(value: float | None, form: str, full_value: float, style: str) -> Text:
    if value is None:
        return Text(UNKNOWN)
    columns = round(_BAR_COLUMNS * min(1, value / full_value))
    return Text.assemble(form.format(value), " ", ("#" * columns, style))

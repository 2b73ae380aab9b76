"""Lays the resources out as lines. No I/O."""

from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from specfleet_api.resource import Control
from specfleet_api.status import Condition
from specfleet_cli.top import learning
from specfleet_cli.top.source import Resource
from specfleet_cli.top.table import UNKNOWN, name_titles, names, number, plain, section, table

_STYLES = {"Ready": "green", "Stalled": "bold red"}
_ABNORMAL = {
    "Stalled": "True",
    "Degraded": "True",
    "Reconciling": "True",
    "MetricsAvailable": "False",
    "ScalingLimited": "True",
}


def lines(
    resources: Sequence[Resource], now: datetime, namespaces: bool, decisions: int, height: int | None = None
) -> list[Text]:
    """The whole view: a table of figures, notes on what is abnormal, learning, and the last decisions.

    Where `height` is too little for all, the resources that are not simply Ready come first, and learning comes last.
    """
    notes = _notes(resources, now, namespaces)
    progress = learning.progress(resources, namespaces)
    versions = learning.versions(resources, namespaces)
    recent = _decisions(resources, now, namespaces, decisions)
    if height is None:
        figures = _figures(resources, namespaces)
    else:
        spare = height - len(resources) - 1
        notes = _cut(notes, max(height // 4, spare - len(recent)))
        spare -= len(notes)
        learning_room = spare - min(len(recent), height // 3)
        progress = _cut_or_drop(progress, learning_room)
        versions = _cut_or_drop(versions, learning_room - len(progress))
        recent = recent[: max(height // 3, spare - len(progress) - len(versions))]
        room = height - len(notes) - len(progress) - len(versions) - len(recent)
        if len(resources) >= room:
            resources = sorted(resources, key=lambda each: _state(each) == "Ready")
        figures = _cut(_figures(resources, namespaces), room)
    return [*figures, *notes, *progress, *versions, *recent]


def _cut(rows: list[Text], room: int) -> list[Text]:
    """Shortens a section to `room` lines, of which the last counts those left out."""
    kept = max(room - 1, 0)
    return rows if len(rows) <= room else [*rows[:kept], Text(f"and {len(rows) - kept} more", "dim")]


def _cut_or_drop(rows: list[Text], room: int) -> list[Text]:
    """Shortens a section, or leaves it out if only its blank line, its titles and the count would remain."""
    return _cut(rows, room) if len(rows) <= room or room > 3 else []


def _figures(resources: Sequence[Resource], namespaces: bool) -> list[Text]:
    rows = []
    for resource in resources:
        status = resource.status
        speculation = resource.status.speculation
        state = _state(resource)
        figures = [
            UNKNOWN if status.replicas is None else f"{status.ready_replicas or 0}/{status.replicas}",
            number(speculation.k if speculation else None, "{}"),
            number(speculation.acceptance_rate if speculation else None, "{:.2f}"),
            number(speculation.speedup if speculation else None, "{:.2f}x"),
            number(status.kv_usage, "{:.0%}"),
        ]
        rows.append([*names(resource, namespaces), plain(state, _STYLES.get(state, "yellow")), *map(Text, figures)])
    return table([*name_titles(namespaces), "STATE", "REPLICAS", "K", "ACCEPTANCE", "SPEEDUP", "KV"], rows)


def _condition(resource: Resource, kind: str, status: str) -> Condition | None:
    return next((c for c in resource.status.conditions if (c.type, c.status) == (kind, status)), None)


def _state(resource: Resource) -> str:
    """The one word in the column STATE."""
    if resource.metadata.deletion_timestamp:
        return "Terminating"
    if resource.status.observed_generation != resource.metadata.generation:
        return "Pending"
    if _condition(resource, "Stalled", "True"):
        return "Stalled"
    if resource.spec.control == Control.PAUSED:
        return "Paused"
    progress = _condition(resource, "Degraded", "True")
    progress = progress or _condition(resource, "Reconciling", "True") or _condition(resource, "Ready", "False")
    if progress:
        return progress.reason
    not_loaded = _condition(resource, "DraftLoaded", "False")
    if not_loaded and not_loaded.reason == "Unloaded":
        return "Unloaded"
    not_speculating = _condition(resource, "Speculating", "False")
    return "Fallback" if not_speculating and not_speculating.reason == "Fallback" else "Ready"


def _notes(resources: Sequence[Resource], now: datetime, namespaces: bool) -> list[Text]:
    """A row for each condition that is abnormal, and for each firing alert."""
    rows = []
    for resource in resources:
        found = [(c.reason, c.message) for c in resource.status.conditions if _ABNORMAL.get(c.type) == c.status]
        firing = (alert for alert in resource.status.alerts or () if alert.firing(now.timestamp()))
        found += [("Alert", f"{alert.name} asks for {alert.action}") for alert in firing]
        for reason, message in dict.fromkeys(found):
            rows.append([*names(resource, namespaces), plain(reason, "yellow"), plain(message)])
    return section([*name_titles(namespaces), "NOTE", "MESSAGE"], rows)


def _decisions(resources: Sequence[Resource], now: datetime, namespaces: bool, count: int) -> list[Text]:
    made = [(decision, resource) for resource in resources for decision in resource.status.decisions]
    newest = sorted(made, key=lambda pair: pair[0].time.timestamp())[::-1][:count]
    rows = [
        [*names(resource, namespaces), Text(_age(now, each.time)), plain(each.action, "green"), plain(each.reason)]
        for each, resource in newest
    ]
    return section([*name_titles(namespaces), "AGE", "DECISION", "REASON"], rows)


def _age(now: datetime, then: datetime) -> str:
    """The age in the largest unit of which there are two, such as `3m`."""
    age_s = max(0, int(now.timestamp() - then.timestamp()))
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{age_s // unit_s}{unit}" for unit, unit_s in units if age_s >= 2 * unit_s), f"{age_s}s")

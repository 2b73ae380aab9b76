"""Parses a pod's page of metrics, which may hold anything."""

import math
import re

from prometheus_client.parser import text_string_to_metric_families

from specfleet_api import metrics
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import DraftChoice, DraftQuantization
from specfleet_operator.observe.snapshot import Attempt, Histogram, Reading, ReplicaLoad, Traffic, Work

_LOAD = (metrics.KV_USAGE, metrics.RUNNING, metrics.WAITING)
_WORK = (metrics.TRIALS, metrics.HITS, metrics.DECODE_SECONDS, metrics.PLAIN_SECONDS)
_TRAFFIC = (metrics.GENERATION_TOKENS, metrics.PREEMPTIONS)
_WANTED: tuple[str, ...] = (
    *_LOAD,
    *_WORK,
    *_TRAFFIC,
    metrics.REQUEST_SUCCESS,
    metrics.REFUSED,
    metrics.LEVEL_COST,
    metrics.POLICY,
)
_WANTED += (metrics.DRAFT, metrics.DRAFT_SWAP, metrics.DRAFT_POOL)
_VALUE_LIMIT = 1e18
_SERIES_LIMIT = 128
_ERROR_LIMIT = 1000


def parse(text: str) -> Reading:
    """A page of metrics, with its counters as totals. Raises ValueError if the page cannot be read."""
    # Most of a page is long series, for which the library's parser is too slow.
    lines = "\n".join(line for line in text.split("\n") if line.startswith(_WANTED))
    samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
    usable = [sample for sample in samples if _usable(sample.value)]
    values = {sample.name: sample.value for sample in usable}
    policy = next((_policy(sample.labels) for sample in usable if sample.name == metrics.POLICY), None)
    missing = [name for name in (*_LOAD, *_WORK) if name not in values] + ([] if policy else [metrics.POLICY])

    load = work = None
    if values.keys() >= set(_LOAD):
        load = ReplicaLoad(values[metrics.KV_USAGE], int(values[metrics.RUNNING]), int(values[metrics.WAITING]))
    if values.keys() >= set(_WORK):
        work = Work(*(values[name] for name in _WORK))
    problem = f"no usable value for {', '.join(missing)}" if missing else None
    traffic, finished = None, [sample.value for sample in samples if sample.name == metrics.REQUEST_SUCCESS]
    if load and values.keys() >= set(_TRAFFIC) and finished and all(map(_usable, finished)):
        traffic = Traffic(
            arrived=sum(finished) + load.running + load.waiting + values.get(metrics.REFUSED, 0),
            finished=sum(finished),
            tokens=values[metrics.GENERATION_TOKENS],
            preemptions=values[metrics.PREEMPTIONS],
            first_token=_histogram(text, metrics.TIME_TO_FIRST_TOKEN),
            per_token=_histogram(text, metrics.TIME_PER_OUTPUT_TOKEN),
        )
    levels = tuple(_series(text, metrics.TRIALS_PER_POSITION, "position").values()) or None
    drafts = _drafts({sample.name: sample.labels for sample in usable})
    return Reading(load, work, values.get(metrics.LEVEL_COST), policy, problem, levels, traffic, *drafts)


def sum_each(text: str) -> dict[str, float]:
    """Each metric's sum over its labels."""
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if _usable(sample.value):
                sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return sums


def _drafts(info: dict[str, dict[str, str]]) -> tuple[DraftChoice | None, Attempt | None, tuple[str, ...] | None]:
    def choice(labels: dict[str, str]) -> DraftChoice:
        quantization = DraftQuantization(labels.get("quantization", "auto"))
        return DraftChoice(labels.get("model", ""), labels.get("revision") or None, quantization)

    draft, swap, pool = map(info.get, (metrics.DRAFT, metrics.DRAFT_SWAP, metrics.DRAFT_POOL))
    return (
        choice(draft) if draft else None,
        Attempt(choice(swap), swap.get("error", "")[:_ERROR_LIMIT]) if swap else None,
        tuple(filter(None, pool.get("workers", "").split(","))) if pool else None,
    )


def _usable(value: float) -> bool:
    return math.isfinite(value) and 0 <= value < _VALUE_LIMIT


def _series(text: str, name: str, label: str) -> dict[float, float]:
    """A metric's values by a numeric label, rising. Empty if any of them is unusable."""
    # A quote inside a label's value is escaped, so no model name can pass for the label.
    found = re.findall(rf'\n{name}\{{(?:.*,)?{label}="([^"]*)".*\}} (\S+)', f"\n{text}")
    try:
        series = sorted((float(key), float(value)) for key, value in found)
    except ValueError:
        return {}
    sound = len(series) <= _SERIES_LIMIT and all(key >= 0 and _usable(value) for key, value in series)
    return dict(series) if sound else {}


def _histogram(text: str, name: str) -> Histogram:
    totals = _series(text, f"{name}_bucket", "le")
    return {bound: total - below for (bound, total), below in zip(totals.items(), [0, *totals.values()], strict=False)}


def _policy(labels: dict[str, str]) -> Policy | None:
    try:
        return Policy(Mode(labels["mode"]), int(labels["k"]), labels["probe"] == "true", labels["lookup"] == "true")
    except (KeyError, ValueError):
        return None

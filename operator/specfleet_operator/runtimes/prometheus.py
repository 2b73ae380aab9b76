"""Reads values from a page in Prometheus's text format. The page comes from a pod, and may hold anything."""

import math
import re

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from specfleet_operator.runtimes.reading import Histogram

_VALUE_LIMIT = 1e18
"""A larger value is not believed, so that sums over pods stay finite."""
_SERIES_LIMIT = 128
"""The most buckets or positions of one metric. It bounds the status, where they are pooled."""


def is_usable(value: float) -> bool:
    return math.isfinite(value) and 0 <= value < _VALUE_LIMIT


def read_samples(page: str) -> list[Sample]:
    """Raises ValueError if the page cannot be read."""
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def read_series(page: str, name: str, label: str) -> dict[float, float]:
    """A metric's values by a numeric label, rising, and summed over its other labels. Empty if any is unusable."""
    # A quote inside a label's value is escaped, so no model name can pass for the label.
    found = re.findall(rf'\n{name}\{{(?:.*,)?{label}="([^"]*)".*\}} (\S+)', f"\n{page}")
    try:
        series = sorted((float(key), float(value)) for key, value in found)
    except ValueError:
        return {}
    sums: dict[float, float] = {}
    for key, value in series:
        sums[key] = sums.get(key, 0) + value
    sound = len(sums) <= _SERIES_LIMIT and all(key >= 0 and is_usable(value) for key, value in series)
    return sums if sound else {}


def read_histogram(page: str, name: str) -> Histogram:
    """Turns a histogram's cumulative buckets into the count of each bucket alone."""
    totals = read_series(page, f"{name}_bucket", "le")
    return {bound: total - below for (bound, total), below in zip(totals.items(), [0, *totals.values()], strict=False)}

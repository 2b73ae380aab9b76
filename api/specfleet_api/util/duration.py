"""Reads a duration as Kubernetes writes one."""

import re

_UNITS_S = {"h": 3600, "m": 60, "s": 1}


def seconds(duration: str) -> int:
    """A duration in whole hours, minutes and seconds, such as `1m30s`, in seconds. Raises ValueError for other text."""
    if not re.fullmatch(r"([0-9]{1,9}[hms])+", duration):
        raise ValueError(f"{duration!r:.40} is not a duration such as 30m or 168h")
    return sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(r"([0-9]+)([hms])", duration))


def latency_s(latency: str) -> float:
    """A latency, such as `150ms` or `1.5s`, in seconds. Raises ValueError for other text."""
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?m?s", latency):
        raise ValueError(f"{latency!r:.40} is not a time such as 20ms or 1.5s")
    return float(latency[:-2]) / 1000 if latency.endswith("ms") else float(latency[:-1])

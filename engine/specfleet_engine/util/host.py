"""The cores and memory that this process may use, a container's limits included."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cores(root: Path = CGROUP) -> int:
    """Returns the usable cores: min(visible cores, floor(quota / period)), and at least 1.

    The quota is rounded down, because threads beyond it would be throttled in the middle of a pass.
    """
    visible = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        visible = len(os.sched_getaffinity(0))
    limit = _read_limit(root, "cpu.max") or _read_limit(root, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not limit:
        return visible
    quota_us, period_us = limit
    return max(1, min(visible, math.floor(quota_us / period_us)))


def memory_bytes(root: Path = CGROUP) -> int:
    """Returns the installed memory, or the limit of cgroup v2 or v1 if that is lower."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_read_limit(root, "memory.max"), *_read_limit(root, "memory/memory.limit_in_bytes")])


def _read_limit(root: Path, *names: str) -> list[int]:
    """Returns the numbers in the cgroup files, or none if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (root / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []

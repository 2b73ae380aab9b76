"""The cores and memory that this process may use, a container's limits included."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def _numbers(root: Path, *names: str) -> list[int]:
    """The numbers in the files, or none if one is missing or says that there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (root / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def cores(root: Path = CGROUP) -> int:
    """A quota is rounded down: threads beyond it would be throttled in the middle of a pass."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers(root, "cpu.max") or _numbers(root, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(visible, math.floor(quota[0] / quota[1]))) if quota else visible


def memory_bytes(root: Path = CGROUP) -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_numbers(root, "memory.max"), *_numbers(root, "memory/memory.limit_in_bytes")])

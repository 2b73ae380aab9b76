"""Describes the machine that a benchmark runs on, and measures its memory bandwidth."""

import platform
import subprocess
import sys
from pathlib import Path

from specfleet_engine.util import host

_BANDWIDTH_SCRIPT = """
import sys, time, torch
torch.set_num_threads(int(sys.argv[1]))
x = torch.ones(1 << 29)
best = 0
for _ in range(12):
    started = time.perf_counter()
    x.sum()
    best = max(best, x.nbytes / (time.perf_counter() - started))
print(best)
"""


def bandwidth() -> float:
    """Measures bytes a second, as the best of 12 sums over 2 GiB. A child process holds that memory."""
    return float(subprocess.check_output([sys.executable, "-c", _BANDWIDTH_SCRIPT, str(host.cores())]))


def describe() -> str:
    """Names the CPU, and the number of cores that this process may use."""
    info = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in info.read_text().splitlines()] if info.exists() else []
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    name = f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})" if "model name" in cpu else None
    return f"{host.cores()} cores of {name or platform.machine()}"

"""What the hardware is, and how fast it reads memory."""

import platform
import subprocess
import sys
from pathlib import Path

from specfleet_engine.util import host

_SUM = """
import sys, time, torch
torch.set_num_threads(int(sys.argv[1]))
x, best = torch.ones(1 << 29), 0
for _ in range(12):
    started = time.perf_counter()
    x.sum()
    best = max(best, x.nbytes / (time.perf_counter() - started))
print(best)
"""


def bandwidth() -> float:
    """The best bytes a second of a 2 GiB torch sum. It runs in its own process, so it adds nothing to our memory."""
    return float(subprocess.check_output([sys.executable, "-c", _SUM, str(host.cores())]))


def describe() -> str:
    info = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in info.read_text().splitlines()] if info.exists() else []
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    name = f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})" if "model name" in cpu else None
    return f"{host.cores()} cores of {name or platform.machine()}"

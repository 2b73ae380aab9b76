"""What the commands that start other servers have in common."""

import signal
import subprocess
import sys
from collections.abc import Callable

from specfleet_api.settings import StartupError
from specfleet_cli.bench.errors import BenchError
from specfleet_engine.kernels.cpu.library import usable_variants


def count(text: str) -> int:
    """Parses a whole number of at least 1. argparse shows this function's name in its error."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def commit() -> str:
    """Names the checkout's commit, or is empty outside a checkout."""
    return subprocess.getoutput("git describe --always --dirty 2>/dev/null")


def has_bf16() -> bool:
    """Whether the CPU multiplies in bfloat16."""
    return any("bf16" in build for build in usable_variants())


def run(main: Callable[[], None]) -> None:
    """Runs a command, and ends it with one line for an expected error."""
    # A frozen server would never exit by itself, so these signals must reach the command's clean-up.
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        main()
    except (BenchError, StartupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; any finished runs are saved")

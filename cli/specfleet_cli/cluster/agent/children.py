"""Waits for a child process, and cleans up after it as a container runtime would."""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress


async def wait_for_exit(child: subprocess.Popen[bytes]) -> None:
    """Returns when the child has ended. It stays unreaped, so its pid cannot pass to another process before `reap`."""
    while not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        await asyncio.sleep(0.1)


def reap(child: subprocess.Popen[bytes]) -> int:
    """Kills the child's whole process group, and returns its exit code, which is 128 + N after signal N."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    code = child.wait()
    return code if code >= 0 else 128 - code

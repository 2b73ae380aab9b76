"""Starts background processes, and keeps a record of each so that another process can end it later."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from specfleet_cli.cluster.paths import ClusterPaths, write_private
from specfleet_cli.cluster.signals import uninterrupted

AGENT = "node-agent"
"""The name of the node agent's record and log."""
POD_PREFIX = "pod-"
"""How the name of each container's record begins."""
_KILL_TIMEOUT_S = 10
"""The longest wait for a process to disappear after SIGKILL."""


def identity(pid: int) -> str | None:
    """Returns "PID START_TICK BOOT_ID" for a live process, and None for one that has ended.

    A pid is reused, but never with the same start tick in the same boot, so this names one process for good.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    # These are fields 3, 20 and 22 of proc_pid_stat(5). The list starts after field 2, the name, which may hold spaces.
    state = fields[0]
    threads = int(fields[17])
    start_tick = fields[19]
    if state in "ZX" and threads <= 1:  # A process whose main thread has ended shows as a zombie while others run.
        return None
    return f"{pid} {start_tick} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def live_pid(recorded: str) -> int | None:
    """Returns the pid of the process with this identity, if it still runs."""
    pid = recorded.partition(" ")[0]
    return int(pid) if pid.isdigit() and identity(int(pid)) == recorded else None


class Processes:
    """The processes of one cluster, by name. Each leads a session of its own, and has a file with its identity."""

    def __init__(self, layout: ClusterPaths) -> None:
        self._records = layout.state / "processes"

    def spawn(
        self, name: str, argv: Sequence[str], *, env: Mapping[str, str], cwd: Path, log: Path
    ) -> subprocess.Popen[bytes]:
        """Starts a process and records it, with no Ctrl-C in between. Its output is appended to `log`."""
        log.parent.mkdir(parents=True, exist_ok=True)
        with uninterrupted(), log.open("ab") as output:
            child = subprocess.Popen(
                argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                write_private(self._records / name, identity(child.pid) or "")
            except OSError:
                child.kill()
                raise
        return child

    def forget(self, name: str) -> None:
        """Removes the record of a process that has ended."""
        (self._records / name).unlink(missing_ok=True)

    def pid(self, name: str) -> int | None:
        """The pid of the process with this name, if it runs."""
        try:
            return live_pid((self._records / name).read_text())
        except FileNotFoundError:
            return None

    def running(self) -> list[str]:
        return sorted(record.name for record in self._records.glob("[!.]*") if self.pid(record.name))

    def stop(self, name: str) -> None:
        self._stop([name], grace_s=10)

    def stop_all(self) -> None:
        # The agent goes first, so that it starts nothing more. The control plane goes last and gets
        # no grace, since its state is discarded.
        self._stop([AGENT], grace_s=5, with_descendants=False)
        self._stop([name for name in self.running() if name.startswith(POD_PREFIX)], grace_s=2)
        self._stop(self.running(), grace_s=0)

    def _stop(self, names: list[str], grace_s: float, with_descendants: bool = True) -> None:
        """Sends SIGTERM to the named processes, and after `grace_s` SIGKILL to them and their descendants."""
        leaders = _identities(pid for pid in map(self.pid, names) if pid and pid != os.getpid())
        # Descendants are listed first, since they cannot be traced once their leader has ended.
        descendants = [found for leader in leaders for found in _descendants(leader)] if with_descendants else []
        _signal_and_wait(leaders, signal.SIGTERM, grace_s)
        _signal_and_wait(leaders + descendants, signal.SIGKILL, _KILL_TIMEOUT_S)


def _identities(pids: Iterable[int]) -> list[str]:
    return [found for found in map(identity, pids) if found]


def _signal_and_wait(identities: list[str], number: signal.Signals, timeout_s: float) -> None:
    for pid in map(live_pid, identities):
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    deadline = time.monotonic() + timeout_s
    while any(map(live_pid, identities)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _descendants(leader: str) -> list[str]:
    """The identities of a leader's children at any depth, and of the orphans that are still in its session."""
    leader_pid = live_pid(leader)
    if not leader_pid:
        return []
    pids = set()
    with suppress(psutil.NoSuchProcess):
        pids = {child.pid for child in psutil.Process(leader_pid).children(recursive=True)}
    for pid in psutil.pids():
        with suppress(OSError):
            if pid != leader_pid and os.getsid(pid) == leader_pid:
                pids.add(pid)
    return _identities(pids)

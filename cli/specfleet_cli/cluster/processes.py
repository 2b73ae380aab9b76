"""Starts background processes, and keeps a record of each so that another process can end it later."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from specfleet_cli.cluster.layout import Layout, write_private
from specfleet_cli.cluster.signals import uninterrupted

AGENT = "node-agent"
POD_PREFIX = "pod-"


def identity(pid: int) -> str | None:
    """Names a live process for good: a pid comes round again, but not with the same boot and start tick."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    state, threads, start_tick = fields[0], int(fields[17]), fields[19]
    if state in "ZX" and threads <= 1:
        return None
    return f"{pid} {start_tick} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def live_pid(recorded: str) -> int | None:
    pid = recorded.partition(" ")[0]
    return int(pid) if pid.isdigit() and identity(int(pid)) == recorded else None


class Processes:
    """The processes of one cluster. Each leads a process group of its own."""

    def __init__(self, layout: Layout) -> None:
        self._records = layout.state / "processes"

    def spawn(
        self, name: str, argv: Sequence[str], env: Mapping[str, str], cwd: Path, log: Path
    ) -> subprocess.Popen[bytes]:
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
        (self._records / name).unlink(missing_ok=True)

    def pid(self, name: str) -> int | None:
        try:
            return live_pid((self._records / name).read_text())
        except FileNotFoundError:
            return None

    def running(self) -> list[str]:
        return sorted(record.name for record in self._records.glob("[!.]*") if self.pid(record.name))

    def stop(self, name: str) -> None:
        self._stop([name], grace_s=10)

    def stop_all(self) -> None:
        # The agent goes first, so that it starts nothing more. The control plane's state is discarded anyway.
        self._stop([AGENT], grace_s=5, whole_family=False)
        self._stop([name for name in self.running() if name.startswith(POD_PREFIX)], grace_s=2)
        self._stop(self.running(), grace_s=0)

    def _stop(self, names: list[str], grace_s: float, whole_family: bool = True) -> None:
        leaders = [who for name in names if (pid := self.pid(name)) and pid != os.getpid() and (who := identity(pid))]
        family = [*leaders, *(who for leader in leaders for who in _descendants(leader))] if whole_family else leaders
        for targets, sent, wait_s in ((leaders, signal.SIGTERM, grace_s), (family, signal.SIGKILL, 10)):
            for who in targets:
                if pid := live_pid(who):
                    with suppress(ProcessLookupError):
                        os.kill(pid, sent)
            deadline = time.monotonic() + wait_s
            while any(map(live_pid, targets)) and time.monotonic() < deadline:
                time.sleep(0.02)


def _descendants(leader: str) -> list[str]:
    """Children, and the orphans that are still in the leader's session."""
    if not (pid := live_pid(leader)):
        return []
    found = set()
    with suppress(psutil.NoSuchProcess):
        found = {child.pid for child in psutil.Process(pid).children(recursive=True)}
    for other in psutil.pids():
        with suppress(OSError):
            if other != pid and os.getsid(other) == pid:
                found.add(other)
    return [who for other in found if (who := identity(other))]

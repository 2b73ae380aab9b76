"""Server processes, of which only one runs at a time. The others are frozen, or ended when memory is short."""

import contextlib
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from specfleet_cli.bench.errors import BenchError
from specfleet_cli.cluster.ports import free_ports
from specfleet_engine.util import host

PORT = "<port>"
"""In a command, this stands for a free HTTP port."""
CONTROL_PORT = "<control port>"
"""In a command, this stands for a free port for specfleet's control service."""
_START_S = 600
"""How long a server may take to become healthy."""
_SPARE_BYTES = 1 << 30
"""The memory that is kept free beside the servers."""


@dataclass(frozen=True)
class Launch:
    """How to start a server, and the memory that it needs. Equal launches share a process."""

    name: str
    command: tuple[str, ...]
    memory_bytes: int = field(compare=False)
    env: dict[str, str] = field(default_factory=dict, compare=False)


class Server:
    """One server process with its workers, on free loopback ports."""

    def __init__(self, launch: Launch, logs: Path) -> None:
        ports = dict(zip((PORT, CONTROL_PORT), map(str, free_ports(2)), strict=True))
        self.url = f"http://127.0.0.1:{ports[PORT]}"
        self.control = f"127.0.0.1:{ports[CONTROL_PORT]}"
        self.log = logs / (re.sub(r"\W+", "-", launch.name) + ".log")
        self.warmed_at: set[int] = set()
        """The concurrencies at which this process has been warmed up."""
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [ports.get(word, word) for word in launch.command],
                env=os.environ | launch.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that one signal reaches its workers too
            )

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + _START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.25)
        raise BenchError(f"the server is not healthy; see {self.log}")

    def others_cpu_s(self) -> dict[int, float]:
        """The CPU time so far of each process that is neither this server's nor the client."""
        seconds = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid != os.getpid() and os.getsid(process.pid) != self._process.pid:
                    seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds

    def other_cores_since(self, before: dict[int, float], seconds: float) -> float:
        """The mean number of cores that other processes used in the `seconds` since `others_cpu_s` gave `before`."""
        return sum(now - before.get(pid, 0) for pid, now in self.others_cpu_s().items()) / seconds

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self) -> None:
        workers = psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []
        self.signal(signal.SIGKILL)
        self._process.wait()
        psutil.wait_procs(workers, timeout=3)  # their memory is free only when they have gone


class Servers:
    """The started servers, kept frozen with SIGSTOP between runs so that they need not load again."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = logs
        self._frozen: dict[Launch, Server] = {}  # the longest unused comes first

    @contextlib.contextmanager
    def running(self, launch: Launch) -> Iterator[Server]:
        """Starts or thaws the launch's server for the block, and freezes it afterwards. An error kills it."""
        server = self._frozen.pop(launch, None)
        self.make_room(0 if server else launch.memory_bytes)
        server = server or Server(launch, self._logs)
        try:
            server.signal(signal.SIGCONT)
            server.wait_until_healthy()
            yield server
        except BaseException:
            server.kill()
            raise
        server.signal(signal.SIGSTOP)
        self._frozen[launch] = server

    def make_room(self, size_bytes: int) -> None:
        """Kills frozen servers, the least recently used first, until this much memory is free."""
        while self._frozen and _free_bytes() < size_bytes + _SPARE_BYTES:
            self._frozen.pop(next(iter(self._frozen))).kill()

    def keep_only(self, launches: Iterable[Launch] = ()) -> None:
        """Kills every frozen server but those of these launches."""
        for launch in self._frozen.keys() - set(launches):
            self._frozen.pop(launch).kill()


def _free_bytes() -> int:
    """Returns the machine's available memory, less what lies beyond this container's limit."""
    memory = psutil.virtual_memory()
    return memory.available - (memory.total - host.memory_bytes())

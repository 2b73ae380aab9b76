"""Moves the benchmark into a network namespace that has only loopback, so that no peer can call out or be reached."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_OUTSIDE = "SPECFLEET_BENCH_OUTER_NAMESPACE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolate() -> None:
    """Runs this command again, in a new namespace, where this call returns."""
    namespace = str(Path("/proc/self/ns/net").readlink())
    if os.environ.get(_OUTSIDE, namespace) == namespace:
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {_OUTSIDE: namespace, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvpe("unshare", ["unshare", *user, "--net", sys.executable, *sys.orig_argv[1:]], env)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

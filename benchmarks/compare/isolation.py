"""Moves the benchmark into a network namespace that has only loopback, so that no peer can call out or be reached."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_OUTER_NAMESPACE_VARIABLE = "SPECFLEET_BENCH_OUTER_NAMESPACE"
"""The variable that records the namespace that the command started in."""
_SIOCSIFFLAGS = 0x8914
"""The ioctl that sets a network interface's flags."""
_IFF_UP = 1
"""The flag that brings an interface up."""


def isolate() -> None:
    """Executes this command again in a new network namespace. There, this call brings loopback up and returns."""
    namespace = str(Path("/proc/self/ns/net").readlink())
    if os.environ.get(_OUTER_NAMESPACE_VARIABLE, namespace) == namespace:
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {
            _OUTER_NAMESPACE_VARIABLE: namespace,
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DO_NOT_TRACK": "1",
        }
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvpe("unshare", ["unshare", *user, "--net", sys.executable, *sys.orig_argv[1:]], env)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

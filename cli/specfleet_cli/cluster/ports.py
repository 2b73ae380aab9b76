"""Chooses ports for programs that must be told theirs before they start."""

import random
import socket
from itertools import islice

from specfleet_cli.cluster.credentials import LOOPBACK
from specfleet_cli.cluster.paths import ClusterError

_CANDIDATES = range(20_000, 29_000)
"""Below the ephemeral ports, of which the kernel may give any to another process before the program has bound it."""


def free_ports(count: int, candidates: range = _CANDIDATES) -> list[int]:
    """Returns different loopback ports that are free at present. They are random, so that two callers seldom clash."""
    shuffled = random.SystemRandom().sample(candidates, len(candidates))
    ports = list(islice(filter(_is_free, shuffled), count))
    if len(ports) < count:
        raise ClusterError(f"fewer than {count} of the ports {candidates[0]} to {candidates[-1]} are free")
    return ports


def _is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True

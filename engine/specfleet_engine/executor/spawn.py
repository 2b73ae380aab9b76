"""Starts the other ranks of this machine."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

from specfleet_api.settings import EngineSettings
from specfleet_engine.distributed.channel import Rendezvous


def spawn_ranks(
    settings: EngineSettings, rendezvous: Rendezvous, beside_leader: bool, on_exit: Callable[[int, int], object]
) -> list["subprocess.Popen[bytes]"]:
    """Each ends when its input closes, so none outlives this process. `on_exit` gets a local rank and its status."""
    children = []
    for local_rank in range(1, settings.local_ranks):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "specfleet_engine.executor.worker"],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C must leave it running while the leader drains
        )
        assert child.stdin
        pickle.dump((settings, rendezvous, local_rank, beside_leader), child.stdin)
        child.stdin.flush()
        threading.Thread(target=lambda n, c: on_exit(n, c.wait()), args=(local_rank, child), daemon=True).start()
        children.append(child)
    return children

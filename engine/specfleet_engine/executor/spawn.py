"""Starts the worker processes of this machine."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

from specfleet_api.settings import EngineSettings
from specfleet_engine.distributed.channel import Rendezvous


def spawn_ranks(
    settings: EngineSettings, rendezvous: Rendezvous, on_leader_node: bool, on_exit: Callable[[int, int], object]
) -> list["subprocess.Popen[bytes]"]:
    """Starts every local rank but the first. `on_exit` is called with a child's local rank and exit status.

    A child exits when its standard input closes, so none outlives this process.
    """

    def report_exit(local_rank: int, child: "subprocess.Popen[bytes]") -> None:
        on_exit(local_rank, child.wait())

    children = []
    for local_rank in range(1, settings.local_ranks):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "specfleet_engine.executor.worker"],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C must leave it running while the leader drains
        )
        assert child.stdin
        pickle.dump((settings, rendezvous, local_rank, on_leader_node), child.stdin)
        child.stdin.flush()
        threading.Thread(target=report_exit, args=(local_rank, child), daemon=True).start()
        children.append(child)
    return children

import os
import signal
import subprocess

import psutil
import pytest

from specfleet_cli.cluster.agent.node import Addresses
from specfleet_cli.cluster.paths import ClusterPaths
from specfleet_cli.cluster.processes import Processes, identity
from specfleet_cli.cluster.signals import uninterrupted
from tests.support.cli import eventually


def test_a_recycled_pid_is_not_signalled(tmp_path):
    processes = Processes(ClusterPaths(tmp_path))
    with processes.spawn("etcd", ["sleep", "60"], env=os.environ, cwd=tmp_path, log=tmp_path / "log") as stranger:
        record = tmp_path / "state" / "processes" / "etcd"
        pid, start_tick, boot = record.read_text().split()
        for stale in (f"{pid} {int(start_tick) - 1} {boot}", f"{pid} {start_tick} an-earlier-boot", "", "garbage"):
            record.write_text(stale)
            processes.stop_all()
            assert stranger.poll() is None
        record.write_text(f"{pid} {start_tick} {boot}")
        processes.stop_all()
        assert stranger.wait() < 0


def test_stopping_reaches_orphans_and_children_in_other_sessions(tmp_path):
    processes = Processes(ClusterPaths(tmp_path))
    script = "trap '' TERM; (sleep 60 & echo $!); setsid sleep 60 & echo $!; wait"
    with processes.spawn("etcd", ["sh", "-c", script], env=os.environ, cwd=tmp_path, log=tmp_path / "log"):
        eventually(lambda: (tmp_path / "log").read_text().count("\n") == 2)
        pids = [int(pid) for pid in (tmp_path / "log").read_text().split()]
        assert all(map(identity, pids))
        processes.stop_all()
    assert not any(map(identity, pids))


def test_a_zombie_is_not_running():
    with subprocess.Popen(["true"]) as child:
        eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
        assert identity(child.pid) is None


def test_ctrl_c_waits_for_an_uninterrupted_block():
    finished = False
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        finished = True
    signal.signal(signal.SIGINT, previous)
    assert finished


def test_clusters_never_share_a_range():
    held = [Addresses() for _ in range(100)]
    assert len({addresses.network for addresses in held}) == 100

"""The life of every rank but the leader: join, load a shard, follow orders, exit."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

from specfleet_api.settings import CONTROL_TOKEN_ENV, EXIT_CANNOT_START, EngineSettings, StartupError
from specfleet_engine.distributed.channel import BROKEN, PULSE_S, RankChannel, Rendezvous, encode, terms
from specfleet_engine.executor.spawn import spawn_ranks

_RETRY_S, _CONNECT_S = 0.5, 5


class RankWorker:
    """Has joined once it is made. It waits for the leader as long as that takes."""

    def __init__(self, settings: EngineSettings, rendezvous: Rendezvous, local_rank: int, beside_leader: bool) -> None:
        self.local_rank, self._beside_leader, self.leaving = local_rank, beside_leader, False
        while True:
            try:
                self._link = RankChannel(socket.create_connection((rendezvous.host, rendezvous.port), _CONNECT_S))
                self._link.authenticate(rendezvous.key, leading=False)
                self._link.send(encode(terms(settings), beside_leader))
                self.rank, refusal = self._link.receive()
                break
            except AuthenticationError as error:
                raise StartupError(f"the leader at {rendezvous.host} has another {CONTROL_TOKEN_ENV}") from error
            except BROKEN:
                time.sleep(_RETRY_S)
        if refusal:
            raise StartupError(f"the leader refuses this worker: {refusal}")
        self._link.set_patience(0)
        threading.Thread(target=self._pulse, daemon=True).start()

    def assemble(self) -> str:
        (leader,) = self.order()
        return str(leader) if self._beside_leader else self._link.own_host

    def collect(self, value: Any) -> list[Any]:
        self.say("reply", value)
        return list(self.order()[0])

    def order(self) -> tuple[Any, ...]:
        try:
            order = self._link.receive()
        except BROKEN:
            _exit(1, "error: the leader has gone")
        return _exit(0) if order == ("stop",) else order

    def say(self, *message: object) -> None:
        with contextlib.suppress(OSError):
            self._link.send(encode(*message))

    def _pulse(self) -> None:
        """It also ends a process that is stuck in an exchange with a leader that has gone."""
        with contextlib.suppress(OSError):
            while True:
                self._link.send(encode("leaving" if self.leaving else "pulse"))
                time.sleep(PULSE_S)
        _exit(1, "error: the leader has gone")


def serve_node(settings: EngineSettings, rendezvous: Rendezvous) -> NoReturn:
    """Runs the ranks of a machine other than the leader's."""
    print(f"joining the leader on port {rendezvous.port} of {rendezvous.host}", file=sys.stderr, flush=True)

    def on_exit(local_rank: int, status: int) -> None:
        if status:
            _exit(1, f"error: local rank {local_rank} exited with {status}")

    children = spawn_ranks(settings, rendezvous, False, on_exit)  # noqa: F841  (they end if their pipes are dropped)
    _work(settings, rendezvous, 0, False)


def _work(settings: EngineSettings, rendezvous: Rendezvous, local_rank: int, beside_leader: bool) -> NoReturn:
    worker = None

    def on_signal(number: int, _: object) -> None:
        """The leader drains first, since its requests need this rank."""
        if worker is None or worker.leaving:
            _exit(0 if worker is None else 128 + number)
        worker.leaving = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    logging.basicConfig(format="%(message)s")
    try:
        from specfleet_engine.executor.mirror import follow  # slow, and holds the GIL, so it comes before the pulses
        from specfleet_engine.loader.rank import load_rank

        worker = RankWorker(settings, rendezvous, local_rank, beside_leader)
        loaded_rank = load_rank(settings, rank_group=worker)
        if not local_rank:
            print(f"serving as rank {worker.rank}", flush=True)
        follow(loaded_rank, worker.order)
    except Exception as error:
        at_start = isinstance(error, StartupError)
        cause = " ".join((str(error) if at_start else repr(error)).split())
        if not at_start:
            traceback.print_exc()
        if worker:
            worker.say("failed", at_start, cause)
        _exit(EXIT_CANNOT_START if at_start else 1, "" if worker and beside_leader else f"error: {cause}")


def _exit(status: int, line: str = "") -> NoReturn:
    """At once: a normal exit would wait for exchanges that can never end."""
    if line:
        print(line, file=sys.stderr, flush=True)
    os._exit(status)


if __name__ == "__main__":
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (sys.stdin.buffer.read(), _exit(1)), daemon=True).start()
    _work(*arguments)

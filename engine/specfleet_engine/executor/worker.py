"""The main program of every rank but the leader: it joins, loads its shard, and runs the leader's commands."""

import contextlib
import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

from specfleet_api.settings import CONTROL_TOKEN_ENV, EngineSettings, StartupError
from specfleet_api.util.exit_hooks import run_exit_hooks
from specfleet_engine.distributed.channel import (
    CHANNEL_ERRORS,
    HEARTBEAT_INTERVAL_S,
    RankChannel,
    Rendezvous,
    encode,
    shared_settings,
)
from specfleet_engine.executor.spawn import spawn_ranks

_RETRY_INTERVAL_S = 0.5
_CONNECT_TIMEOUT_S = 5
_SWITCH_INTERVAL_S = 0.0005
"""How long a pass waits for the GIL while a draft loads. It gives the GIL up at every collective."""


class RankWorker:
    """Implements `RankGroup` on a worker. The constructor joins the leader, and waits for it without a time limit."""

    def __init__(self, settings: EngineSettings, rendezvous: Rendezvous, local_rank: int, on_leader_node: bool) -> None:
        self.local_rank = local_rank
        self._on_leader_node = on_leader_node
        self.leaving = False
        while True:
            try:
                self._channel = RankChannel(
                    socket.create_connection((rendezvous.host, rendezvous.port), _CONNECT_TIMEOUT_S)
                )
                self._channel.authenticate(rendezvous.key, is_leader=False)
                self._channel.send(encode(shared_settings(settings), on_leader_node))
                self.rank, refusal = self._channel.receive()
                if refusal:
                    raise StartupError(f"the leader refuses this worker: {refusal}")
                (from_leader,) = self._channel.receive()
                break
            except AuthenticationError as error:
                raise StartupError(f"the leader at {rendezvous.host} has another {CONTROL_TOKEN_ENV}") from error
            except CHANNEL_ERRORS:
                time.sleep(_RETRY_INTERVAL_S)
        self.settings = replace(settings, **from_leader)
        """Its own settings, with the leader's draft."""
        self._channel.set_receive_timeout(0)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def wait_for_ranks(self) -> str:
        (leader,) = self.next_command()
        return str(leader) if self._on_leader_node else self._channel.local_host

    def all_gather_object(self, value: Any) -> list[Any]:
        self.send("reply", value)
        return list(self.next_command()[0])

    def next_command(self) -> tuple[Any, ...]:
        """Waits for the leader's next message. Exits the process if that is "stop", or if the leader has gone."""
        try:
            command = self._channel.receive()
        except CHANNEL_ERRORS:
            _exit(1, "error: the leader has gone")
        if command == ("stop",):
            _exit(0)
        return command

    def serve(self, run: Callable[[tuple[Any, ...]], None], answer: Callable[[tuple[Any, ...]], object]) -> NoReturn:
        """The main loop. It runs commands in order, and gives each question a thread, since one may take minutes."""
        while True:
            match self.next_command():
                case "question", number, *question:
                    threading.Thread(target=self._answer, args=(answer, number, tuple(question)), daemon=True).start()
                case command:
                    run(command)

    def _answer(self, answer: Callable[[tuple[Any, ...]], object], number: int, question: tuple[Any, ...]) -> None:
        try:
            reply = ("answer", number, answer(question))
        except Exception as error:
            reply = ("no answer", number, str(error) if isinstance(error, StartupError) else repr(error))
        self.send(*reply)

    def send(self, *message: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(encode(*message))

    def _send_heartbeats(self) -> None:
        """Sends heartbeats, and exits the process if the leader has gone, even when it is stuck in a collective."""
        with contextlib.suppress(OSError):
            while True:
                self._channel.send(encode("leaving" if self.leaving else "heartbeat"))
                time.sleep(HEARTBEAT_INTERVAL_S)
        _exit(1, "error: the leader has gone")


def serve_node(settings: EngineSettings, rendezvous: Rendezvous) -> NoReturn:
    """Runs the ranks of a machine other than the leader's."""
    print(f"joining the leader on port {rendezvous.port} of {rendezvous.host}", file=sys.stderr, flush=True)

    def on_exit(local_rank: int, status: int) -> None:
        if status:
            _exit(1, f"error: local rank {local_rank} exited with {status}")

    # The children exit if their pipes are garbage-collected, so the reference must stay.
    _children = spawn_ranks(settings, rendezvous, on_leader_node=False, on_exit=on_exit)
    _run_rank(settings, rendezvous, local_rank=0, on_leader_node=False)


def _run_rank(settings: EngineSettings, rendezvous: Rendezvous, local_rank: int, on_leader_node: bool) -> NoReturn:
    worker = None

    def on_signal(number: int, _: object) -> None:
        """On the first signal, asks the leader to drain, since its requests need this rank. On the second, exits."""
        if worker is None:
            _exit(0)
        if worker.leaving:
            _exit(128 + number)
        worker.leaving = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    logging.basicConfig(format="%(message)s")
    try:
        # Importing torch is slow and holds the GIL, so it must be over before the heartbeats start.
        from specfleet_engine.executor.mirror import CommandRunner
        from specfleet_engine.loader.rank import load_rank

        gc.freeze()  # Freeing a draft takes a collection, which would stall the passes while it walked the imports.
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        worker = RankWorker(settings, rendezvous, local_rank, on_leader_node)
        runner = CommandRunner(worker.settings, load_rank(worker.settings, rank_group=worker), on_leader_node)
        if not local_rank:
            print(f"serving as rank {worker.rank}", flush=True)
        worker.serve(runner.run, runner.answer)
    except Exception as error:
        at_start = isinstance(error, StartupError)
        status = error.exit_status if isinstance(error, StartupError) else 1
        cause = " ".join((str(error) if at_start else repr(error)).split())
        if not at_start:
            traceback.print_exc()
        if worker:
            worker.send("failed", status, cause)
        leader_prints_it = worker is not None and on_leader_node
        _exit(status, "" if leader_prints_it else f"error: {cause}")


def _exit(status: int, line: str = "") -> NoReturn:
    """Prints `line` and exits at once. A normal exit would wait for collectives that can never finish."""
    if line:
        print(line, file=sys.stderr, flush=True)
    run_exit_hooks()
    os._exit(status)


def _exit_with_parent() -> NoReturn:
    sys.stdin.buffer.read()
    _exit(1)


if __name__ == "__main__":
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _run_rank(*arguments)

"""Rank 0's side of tensor parallelism: it admits the workers, sends them commands, and notices when one is lost."""

import contextlib
import logging
import socket
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

from specfleet_api.listening import WILDCARDS, listen
from specfleet_api.settings import EngineSettings, StartupError, TransientStartupError
from specfleet_engine.distributed.channel import (
    CHANNEL_ERRORS,
    HEARTBEAT_TIMEOUT_S,
    RankChannel,
    RankLost,
    Rendezvous,
    encode,
    leader_settings,
    shared_settings,
)
from specfleet_engine.executor.spawn import spawn_ranks

log = logging.getLogger(__name__)

_FAILURE_REPORT_WAIT_S = 1
"""How long to wait for a failed worker's own report of the cause, which may arrive after its exit is noticed."""


class _WorkerHandle(NamedTuple):
    """The leader's record of a worker that has joined."""

    channel: RankChannel
    on_leader_node: bool
    replies: SimpleQueue[Any]
    receiver: threading.Thread


class Leader:
    """Implements `RankGroup` on rank 0, and broadcasts its commands.

    The constructor starts listening, and starts this machine's other ranks.
    """

    rank = 0
    local_rank = 0

    def __init__(
        self,
        settings: EngineSettings,
        rendezvous: Rendezvous | None = None,
        heartbeat_timeout_s: int = HEARTBEAT_TIMEOUT_S,
    ) -> None:
        if rendezvous is None and settings.nodes > 1:
            raise StartupError("ranks on several nodes need a Rendezvous: an address and a key")
        rendezvous = rendezvous or Rendezvous()
        self.lost: Future[Exception] = Future()
        """Set to the first failure of a worker."""
        self.leaving: Future[None] = Future()
        """Set when a worker has been told to stop. It serves until the leader closes."""
        self._settings = settings
        self._key = rendezvous.key
        self._closing = False
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._workers: list[_WorkerHandle] = []
        self._question_numbers = count()
        self._unanswered: dict[int, Future[Any]] = {}
        self._admission_lock = threading.Lock()
        self._all_joined = Future[None]()
        try:
            self._server = listen(rendezvous.host, rendezvous.port)
        except OSError as error:
            cause = f"cannot listen on port {rendezvous.port} of {rendezvous.host}: {error.strerror}"
            raise StartupError(f"{cause}; choose another --rank-port or --host") from error
        host, self.port = self._server.getsockname()[:2]
        threading.Thread(target=self._accept, daemon=True).start()
        local_rendezvous = Rendezvous("127.0.0.1" if host in WILDCARDS else host, self.port, rendezvous.key)
        self.children = spawn_ranks(settings, local_rendezvous, on_leader_node=True, on_exit=self._on_child_exit)

    def wait_for_ranks(self) -> str:
        if self._settings.nodes > 1 and not self._all_joined.done():
            log.info("Waiting for the other nodes to join on port %d.", self.port)
        outcomes: list[Future[Any]] = [self._all_joined, self.lost]
        wait(outcomes, return_when=FIRST_COMPLETED)
        self.check()
        # Prefer the address by which a worker on another node reached this one.
        host = min(self._workers, key=lambda worker: worker.on_leader_node).channel.local_host
        self.send(host)
        return host

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value, *(worker.replies.get() for worker in self._workers)]
        self.send(values)
        return values

    def send(self, *command: object) -> None:
        """Broadcasts a command to every worker."""
        self.check()
        message = encode(*command)
        try:
            for worker in self._workers:
                worker.channel.send(message)
        except OSError as error:
            raise self.explain(error) from error

    def ask(self, *question: object) -> list[Future[Any]]:
        """Has every worker work on a question beside its passes. Any thread may ask. `answers` takes the result."""
        self.check()
        asked = []
        for worker in self._workers:
            number = next(self._question_numbers)
            asked.append(self._unanswered.setdefault(number, Future()))
            try:
                worker.channel.send(encode("question", number, *question))
            except OSError as error:
                raise self.explain(error) from error
        return asked

    def answers(self, asked: list[Future[Any]]) -> list[Any]:
        """Waits for every worker's answer. Raises `StartupError` if one has failed at it, though it serves on."""
        for answer in asked:
            wait([answer, self.lost], return_when=FIRST_COMPLETED)
        self.check()
        return [answer.result() for answer in asked]

    def check(self) -> None:
        """Raises the first failure of a worker, if there has been one."""
        if self.lost.done():
            raise self.lost.result()

    def explain(self, error: BaseException) -> BaseException:
        """Returns the failure of a worker if there is one, as the likely cause of `error`; or else `error` itself."""
        return self.lost.result() if wait([self.lost], _FAILURE_REPORT_WAIT_S).done else error

    def fail(self, error: Exception) -> None:
        """Records the first failure and closes every channel, which ends the other workers and wakes all waiters."""
        if self._closing:
            return
        with contextlib.suppress(InvalidStateError):
            self.lost.set_result(error)
        self._stop_listening()
        for worker in self._workers:
            worker.replies.put(None)
            worker.channel.close()

    def close(self) -> None:
        """Stops every worker."""
        self._closing = True
        self._stop_listening()
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.channel.send(encode("stop"))
        deadline = time.monotonic() + _FAILURE_REPORT_WAIT_S
        for worker in self._workers:
            if worker.receiver is not threading.current_thread():  # a finaliser may call this on any thread
                worker.receiver.join(max(0, deadline - time.monotonic()))
            worker.channel.close()
        for child in self.children:
            child.kill()
            child.communicate()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=(self._server.accept()[0],), daemon=True).start()

    def _admit(self, sock: socket.socket) -> None:
        """Authenticates a connection and gives it a rank. A stranger, such as a port scan, is dropped harmlessly."""
        try:
            channel = RankChannel(sock, self._heartbeat_timeout_s)
            channel.authenticate(self._key, is_leader=True)
            worker_settings, on_leader_node = channel.receive()
            with self._admission_lock:
                refusal = self._refusal(worker_settings, on_leader_node)
                rank = len(self._workers) + 1
                channel.send(encode(rank, refusal))
                if refusal:
                    log.warning("Refused a worker from %s: %s.", channel.remote_host, refusal)
                    channel.close()
                    return
                channel.send(encode(leader_settings(self._settings)))
                replies = SimpleQueue[Any]()
                receiver = threading.Thread(target=self._receive_from, args=(rank, channel, replies), daemon=True)
                self._workers.append(_WorkerHandle(channel, on_leader_node, replies, receiver))
                receiver.start()
                if len(self._workers) == self._settings.tensor_parallel - 1:
                    self._stop_listening()
                    self._all_joined.set_result(None)
        except CHANNEL_ERRORS:
            sock.close()

    def _refusal(self, worker_settings: dict[str, str], on_leader_node: bool) -> str:
        """Why a worker may not join, or an empty string if it may."""
        for name, value in shared_settings(self._settings).items():
            if worker_settings.get(name) != value:
                return f"{name} is {worker_settings.get(name)} on the worker and {value} on the leader"
        remote_ranks = self._settings.tensor_parallel - self._settings.local_ranks
        if not on_leader_node and sum(not worker.on_leader_node for worker in self._workers) == remote_ranks:
            return f"the leader has all its {self._settings.nodes} nodes"
        return ""

    def _stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _receive_from(self, rank: int, channel: RankChannel, replies: SimpleQueue[Any]) -> None:
        """Handles one worker's messages until it fails. A heartbeat needs no handling: it restarts the timeout."""
        who = f"rank {rank} on {channel.remote_host}"
        try:
            while True:
                match channel.receive():
                    case "reply", value:
                        replies.put(value)
                    case "answer", number, value:
                        self._unanswered.pop(number).set_result(value)
                    case "no answer", number, cause:
                        self._unanswered.pop(number).set_exception(StartupError(f"{cause} ({who})"))
                    case ("leaving",):
                        with contextlib.suppress(InvalidStateError):
                            self.leaving.set_result(None)
                    case "failed", exit_status, cause:
                        self.fail(_worker_error(who, exit_status, cause))
                        return
        except BlockingIOError:
            self.fail(RankLost(f"{who} has been silent for {self._heartbeat_timeout_s} s"))
        except CHANNEL_ERRORS:
            self.fail(RankLost(f"{who} has gone"))

    def _on_child_exit(self, local_rank: int, status: int) -> None:
        time.sleep(_FAILURE_REPORT_WAIT_S)
        self.fail(RankLost(f"local rank {local_rank} exited with {status}"))


def _worker_error(who: str, exit_status: int, cause: str) -> Exception:
    """The leader's error for a worker's, so that a failure to start stays a lasting or a passing one."""
    for kind in (StartupError, TransientStartupError):
        if exit_status == kind.exit_status:
            return kind(f"{cause} ({who})")
    return RankLost(f"{who} failed: {cause}")

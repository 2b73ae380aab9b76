"""Rank 0's side of the links: it admits the workers, sends them orders, and notices when one is gone."""

import contextlib
import logging
import socket
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.distributed.channel import BROKEN, SILENCE_S, RankChannel, RankLost, Rendezvous, encode, terms
from specfleet_engine.executor.spawn import spawn_ranks

log = logging.getLogger(__name__)

_LAST_WORDS_S = 1
"""A worker that fails says why on its link, which may be read after its end is seen elsewhere."""


class _Worker(NamedTuple):
    link: RankChannel
    beside_leader: bool
    replies: SimpleQueue[Any]
    listener: threading.Thread


class Leader:
    """Listens, and starts this machine's other ranks, as soon as it is made."""

    rank = local_rank = 0

    def __init__(self, settings: EngineSettings, rendezvous: Rendezvous | None = None) -> None:
        if rendezvous is None and settings.nodes > 1:
            raise StartupError("ranks on several nodes need a Meeting: an address and a key")
        rendezvous = rendezvous or Rendezvous()
        self.lost: Future[Exception] = Future()
        """Set to the first failure of a worker."""
        self.leaving: Future[None] = Future()
        """Set when a worker has been told to stop. It serves until the leader closes."""
        self._settings, self._key, self._closing = settings, rendezvous.key, False
        self._workers: list[_Worker] = []
        self._door, self._complete = threading.Lock(), Future[None]()
        try:
            family = socket.getaddrinfo(rendezvous.host, rendezvous.port, type=socket.SOCK_STREAM)[0][0]
            self._server = socket.create_server((rendezvous.host, rendezvous.port), family=family)
        except OSError as error:
            cause = f"cannot listen on port {rendezvous.port} of {rendezvous.host}: {error.strerror}"
            raise StartupError(f"{cause}; choose another --rank-port or --host") from error
        host, self.port = self._server.getsockname()[:2]
        threading.Thread(target=self._accept, daemon=True).start()
        nearby = Rendezvous({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), self.port, rendezvous.key)
        self.children = spawn_ranks(settings, nearby, True, self._on_child_exit)

    def assemble(self) -> str:
        if self._settings.nodes > 1 and not self._complete.done():
            log.info("Waiting for the other nodes to join on port %d.", self.port)
        endings: list[Future[Any]] = [self._complete, self.lost]
        wait(endings, return_when=FIRST_COMPLETED)
        self.check()
        host = min(self._workers, key=lambda worker: worker.beside_leader).link.own_host
        self.send(host)
        return host

    def collect(self, value: Any) -> list[Any]:
        values = [value, *(worker.replies.get() for worker in self._workers)]
        self.send(values)
        return values

    def send(self, *order: object) -> None:
        self.check()
        message = encode(*order)
        try:
            for worker in self._workers:
                worker.link.send(message)
        except OSError as error:
            raise self.explain(error) from error

    def check(self) -> None:
        if self.lost.done():
            raise self.lost.result()

    def explain(self, error: BaseException) -> BaseException:
        """The loss of a worker, if that is what lies behind the error."""
        return self.lost.result() if wait([self.lost], _LAST_WORDS_S).done else error

    def close(self) -> None:
        """Ends every worker."""
        self._closing = True
        self._shut_door()
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.link.send(encode("stop"))
        deadline = time.monotonic() + _LAST_WORDS_S
        for worker in self._workers:
            if worker.listener is not threading.current_thread():  # the collector may run this on any thread
                worker.listener.join(max(0, deadline - time.monotonic()))
            worker.link.close()
        for child in self.children:
            child.kill()
            child.communicate()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=(self._server.accept()[0],), daemon=True).start()

    def _admit(self, sock: socket.socket) -> None:
        """A stranger, such as a port scan, is turned away and harms nothing."""
        try:
            link = RankChannel(sock)
            link.authenticate(self._key, leading=True)
            theirs, beside_leader = link.receive()
            with self._door:
                refusal = self._refusal(theirs, beside_leader)
                link.send(encode(rank := len(self._workers) + 1, refusal))
                if refusal:
                    log.warning("Refused a worker from %s: %s.", link.other_host, refusal)
                    link.close()
                    return
                replies = SimpleQueue[Any]()
                listener = threading.Thread(target=self._listen, args=(rank, link, replies), daemon=True)
                self._workers.append(_Worker(link, beside_leader, replies, listener))
                listener.start()
                if len(self._workers) == self._settings.tensor_parallel - 1:
                    self._shut_door()
                    self._complete.set_result(None)
        except BROKEN:
            sock.close()

    def _refusal(self, theirs: dict[str, str], beside_leader: bool) -> str:
        for name, value in terms(self._settings).items():
            if theirs.get(name) != value:
                return f"{name} is {theirs.get(name)} on the worker and {value} on the leader"
        places = self._settings.tensor_parallel - self._settings.local_ranks
        if not beside_leader and sum(not worker.beside_leader for worker in self._workers) == places:
            return f"the leader has all its {self._settings.nodes} nodes"
        return ""

    def _shut_door(self) -> None:
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _listen(self, rank: int, link: RankChannel, replies: SimpleQueue[Any]) -> None:
        who = f"rank {rank} on {link.other_host}"
        try:
            while (message := link.receive())[0] != "failed":
                if message[0] == "reply":
                    replies.put(message[1])
                elif message[0] == "leaving":
                    with contextlib.suppress(InvalidStateError):
                        self.leaving.set_result(None)
            _, at_start, cause = message
            self._lose(StartupError(f"{cause} ({who})") if at_start else RankLost(f"{who} failed: {cause}"))
        except BlockingIOError:
            self._lose(RankLost(f"{who} has been silent for {SILENCE_S} s"))
        except BROKEN:
            self._lose(RankLost(f"{who} has gone"))

    def _on_child_exit(self, local_rank: int, status: int) -> None:
        time.sleep(_LAST_WORDS_S)
        self._lose(RankLost(f"local rank {local_rank} exited with {status}"))

    def _lose(self, error: Exception) -> None:
        """Closing every link ends the other workers, and wakes whatever waits for one."""
        if self._closing:
            return
        with contextlib.suppress(InvalidStateError):
            self.lost.set_result(error)
        self._shut_door()
        for worker in self._workers:
            worker.replies.put(None)
            worker.link.close()

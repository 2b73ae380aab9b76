"""Runs a headless worker of a replica that spans nodes, for exactly as long as its leader needs it.

Left to itself, such a worker stops at SIGTERM, which cuts every reply of the replica, and outlives a leader that is
gone.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

RETIRE_PATH = "/specfleet/retire"
_POLL_S = 0.2
_RECONNECT_S = 1
_STOP_S = 10
"""How long vLLM gets to stop before it is killed. By then nothing is left to cut."""
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}
"""A leader whose node has vanished is given up after 40 s."""


@dataclass(frozen=True)
class Leader:
    """The first node of the replica, as a worker sees it."""

    host: str
    store_port: int
    """torch.distributed's rendezvous, which is open for as long as the leader's first rank lives."""
    http_port: int
    control_token: str = field(repr=False)

    def wait_until_gone(self, done: threading.Event) -> None:
        """Waits for the leader to come and to go, and then sets `done`. It gives up once somebody else has."""
        while not done.is_set():
            try:
                connection = socket.create_connection((self.host, self.store_port), timeout=_STOP_S)
            except OSError:
                done.wait(_RECONNECT_S)
                continue
            with connection:
                _wait_until_closed(connection)
            done.set()

    def ask_to_retire(self) -> bool:
        """Asks the leader to drain and exit. Returns False if it does not serve, so that there is nothing to cut."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        headers = {"Authorization": f"Bearer {self.control_token}"}
        request = urllib.request.Request(f"http://{host}:{self.http_port}{RETIRE_PATH}", headers=headers, method="POST")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy must not see the token.
        try:
            with opener.open(request, timeout=_STOP_S) as response:
                return bool(response.status == HTTPStatus.ACCEPTED)
        except OSError as error:
            if isinstance(getattr(error, "reason", None), ConnectionRefusedError | socket.gaierror):
                return False
            print(f"specfleet: the leader was not told to drain ({error}); waiting for it to exit", file=sys.stderr)
            return True


def run_worker(run_vllm: Callable[[], None], leader: Leader) -> bool:
    """Runs vLLM in a child process, which SIGTERM does not reach. Returns False if that ended by itself."""
    child = multiprocessing.get_context("fork").Process(target=run_vllm, name="HeadlessWorker")
    child.start()
    done = threading.Event()
    signalled = threading.Event()

    def on_signal(*_: object) -> None:
        is_second = signalled.is_set()
        signalled.set()
        if is_second or not leader.ask_to_retire():
            done.set()

    signal.signal(signal.SIGTERM, on_signal)
    threading.Thread(target=leader.wait_until_gone, args=(done,), daemon=True).start()
    while child.is_alive() and not done.is_set():
        child.join(_POLL_S)
    as_expected = done.is_set() or signalled.is_set()
    child.terminate()
    child.join(_STOP_S)
    child.kill()
    return as_expected


def announce_choice(address: tuple[str, int], choice: bool) -> None:
    """Tells each worker that connects what the leader has chosen, for as long as this process lives."""
    family, *_ = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)

    def tell(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.sendall(bytes([choice]))
            _wait_until_closed(connection)

    def accept() -> None:
        while True:
            with suppress(ConnectionError):
                connection, _ = listener.accept()
                threading.Thread(target=tell, args=(connection,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def follow_choice(address: tuple[str, int]) -> bool:
    """Waits for the leader's choice. This process gets SIGTERM once that leader is gone, as the next may differ."""
    print("specfleet: waiting for the leader's choice of draft", flush=True)
    while True:
        with suppress(OSError):
            connection = socket.create_connection(address, timeout=_STOP_S)
            answer = connection.recv(1)
            if answer:
                break
        time.sleep(_RECONNECT_S)

    def stop_with_leader() -> None:
        _wait_until_closed(connection)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_leader, daemon=True).start()
    return bool(answer[0])


def _wait_until_closed(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    try:
        while connection.recv(1024):
            pass
    except OSError:
        pass

"""The connection between the leader and one worker. Orders go down it, and pulses come up. It needs no torch."""

import contextlib
import io
import pickle
import secrets
import socket
import struct
import threading
from dataclasses import dataclass, field, fields
from importlib import metadata
from multiprocessing import AuthenticationError, connection
from typing import Any, Protocol

from specfleet_api.settings import EngineSettings, flag

PULSE_S, SILENCE_S = 0.5, 30
"""A rank whose process ends is missed at once. One that freezes, or whose machine vanishes, after the silence."""
_OWN_SETTINGS = ("threads", "mode", "k", "max_k", "lookup", "max_queue")
"""Ranks may differ in these."""
BROKEN = (OSError, EOFError, pickle.UnpicklingError, AuthenticationError)


class RankLost(Exception):
    """The replica cannot go on, since every rank holds a part of every request."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the leader listens, and the secret that a worker must know."""

    host: str = "127.0.0.1"
    port: int = 0
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)


class RankGroup(Protocol):
    """One rank's view of the others."""

    rank: int
    local_rank: int
    """Its place on its machine, which is also its GPU."""

    def assemble(self) -> str:
        """Waits for all ranks. Gives an address of this machine that they can reach."""

    def collect(self, value: Any) -> list[Any]:
        """Every rank's plain value. It waits for as long as the slowest takes."""


def terms(settings: EngineSettings) -> dict[str, str]:
    """What all ranks must have in common."""
    shared = (each.name for each in fields(settings) if each.name not in _OWN_SETTINGS)
    version = next((found.version for found in metadata.distributions(name="specfleet")), "unknown")
    return {"the version": version} | {flag(name): str(getattr(settings, name)) for name in shared}


class _PlainData(pickle.Unpickler):
    """Builds no object but a plan's tuples, so that no message can run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module != "specfleet_engine.kernels.forward_batch" or name not in ("SequenceSlice", "SamplingMetadata"):
            raise pickle.UnpicklingError(f"a message may not hold {module}.{name}")
        return super().find_class(module, name)


def encode(*message: object) -> bytes:
    return pickle.dumps(message)


class RankChannel:
    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_S)
        self.own_host: str = sock.getsockname()[0]
        self.other_host: str = sock.getpeername()[0]
        self._socket, self._lock = sock, threading.Lock()
        self._frames = connection.Connection(sock.dup().detach())
        self.set_patience(SILENCE_S)

    def set_patience(self, seconds: int) -> None:
        """How long `receive` waits before it raises `BlockingIOError`. 0 is for ever."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def authenticate(self, key: bytes, leading: bool) -> None:
        """Each side proves that it knows the key, the worker first."""
        steps = connection.deliver_challenge, connection.answer_challenge
        for step in steps if leading else reversed(steps):
            step(self._frames, key)

    def send(self, message: bytes) -> None:
        with self._lock:
            self._frames.send_bytes(message)

    def receive(self) -> tuple[Any, ...]:
        return tuple(_PlainData(io.BytesIO(self._frames.recv_bytes())).load())

    def close(self) -> None:
        """Wakes any thread that waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

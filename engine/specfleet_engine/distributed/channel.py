"""The control connection between the leader and one worker. It does not import torch.

The leader sends commands, and the worker sends heartbeats and replies. Tensors travel through `collectives` instead.
"""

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

from specfleet_api.listening import unmapped
from specfleet_api.settings import EngineSettings, flag

HEARTBEAT_INTERVAL_S = 0.5
HEARTBEAT_TIMEOUT_S = 30
"""A rank that freezes, or whose machine vanishes, is given up after this. One that exits is noticed at once."""
_PER_RANK_SETTINGS = ("threads", "mode", "k", "max_k", "lookup", "time_per_output_token", "max_queue", "adapters")
"""The settings in which ranks may differ."""
_LEADER_SETTINGS = ("draft", "draft_revision", "draft_quantization")
"""The settings that a worker takes from its leader. Its own may be older or newer, since a swap restarts no rank."""
CHANNEL_ERRORS = (OSError, EOFError, pickle.UnpicklingError, AuthenticationError)
"""What a channel raises when its other end is gone, or is not a rank of this replica."""


class RankLost(Exception):
    """A rank has failed. The replica cannot go on, since every rank holds a part of every request."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the leader listens, and the secret that a worker must know."""

    host: str = "127.0.0.1"
    port: int = 0
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)


class RankGroup(Protocol):
    """One rank's view of the others while they start up. `Leader` and `RankWorker` implement it."""

    rank: int
    local_rank: int
    """Its index among the ranks of its machine, which is also the index of its GPU."""

    def wait_for_ranks(self) -> str:
        """Waits for all ranks to join, and returns an address of this machine that they can reach."""

    def all_gather_object(self, value: Any) -> list[Any]:
        """All-gathers a plain Python value, in the order of the ranks. It has no time limit."""


def shared_settings(settings: EngineSettings) -> dict[str, str]:
    """The version and the settings that all ranks must agree on, under the names that an error shows."""
    shared = (each.name for each in fields(settings) if each.name not in (*_PER_RANK_SETTINGS, *_LEADER_SETTINGS))
    version = next((found.version for found in metadata.distributions(name="specfleet")), "unknown")
    return {"the version": version} | {flag(name): str(getattr(settings, name)) for name in shared}


def leader_settings(settings: EngineSettings) -> dict[str, str | None]:
    """The leader's settings that replace each worker's own, as plain values."""
    values = {name: getattr(settings, name) for name in _LEADER_SETTINGS}
    return {name: None if value is None else str(value) for name, value in values.items()}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds no object but the inputs of a pass, so that no message can run code."""

    _ALLOWED = ("ForwardBatch", "BeamSearch", "unpack_arrays")

    def find_class(self, module: str, name: str) -> Any:
        if module != "specfleet_engine.kernels.forward_batch" or name not in self._ALLOWED:
            raise pickle.UnpicklingError(f"a message may not hold {module}.{name}")
        return super().find_class(module, name)


def encode(*message: object) -> bytes:
    return pickle.dumps(message)


class RankChannel:
    """One end of the connection. Several threads may send, and one may receive."""

    def __init__(self, sock: socket.socket, timeout_s: int = HEARTBEAT_TIMEOUT_S) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * timeout_s)
        # gloo needs every rank to name its address in the same family.
        self.local_host = unmapped(sock.getsockname()[0])
        self.remote_host = unmapped(sock.getpeername()[0])
        self._socket = sock
        self._lock = threading.Lock()
        self._connection = connection.Connection(sock.dup().detach())
        self.set_receive_timeout(timeout_s)

    def set_receive_timeout(self, seconds: int) -> None:
        """Sets how long `receive` waits before it raises `BlockingIOError`. With 0 it waits for ever."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def authenticate(self, key: bytes, is_leader: bool) -> None:
        """Has each side prove that it knows the key, the worker first."""
        steps = connection.deliver_challenge, connection.answer_challenge
        for step in steps if is_leader else reversed(steps):
            step(self._connection, key)

    def send(self, message: bytes) -> None:
        with self._lock:
            self._connection.send_bytes(message)

    def receive(self) -> tuple[Any, ...]:
        return tuple(_RestrictedUnpickler(io.BytesIO(self._connection.recv_bytes())).load())

    def close(self) -> None:
        """Closes the connection, and wakes any thread that waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

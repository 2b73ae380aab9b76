"""Narrows "every interface" to the pod's own address, in each Python process of a vLLM pod.

A real pod has a network of its own, but these share the host's. vLLM's server listens on every interface by default,
and PyTorch's store, where the ranks of a group meet without a password, always does. Both would be open to the user's
network, and two pods would ask for one port. This runs in vLLM's environment, so it imports nothing of specfleet's.
"""

import os
import socket
import sys
from types import ModuleType
from typing import Any


def _narrow_sockets(pod_address: str) -> None:
    bind = socket.socket.bind

    def bind_to_pod(self: socket.socket, address: Any) -> None:
        if self.family == socket.AF_INET and address[0] in ("", "0.0.0.0"):
            address = (pod_address, address[1])
        elif self.family == socket.AF_INET6 and address[0] in ("", "::"):
            address = ("::1", *address[1:])
        bind(self, address)

    socket.socket.bind = bind_to_pod  # type: ignore[method-assign, assignment]


def _narrow_store(store_class: Any) -> None:
    """Hands each TCPStore that serves a socket from Python, since the one that it makes in C++ ignores the host."""
    initialise = store_class.__init__

    def initialise_on_pod(
        self: object,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        if is_master and options.get("master_listen_fd") is None:
            listener = socket.create_server(("", port))
            host_name, port = listener.getsockname()
            options["master_listen_fd"] = listener.detach()
        initialise(self, host_name, port, world_size, is_master, *args, **options)

    store_class.__init__ = initialise_on_pod


class _StoreFinder:
    """Finds no module, but narrows the store as PyTorch is imported, which must wait for vLLM to set its variables."""

    def find_spec(self, name: str, path: object, target: ModuleType | None = None) -> None:
        # torch.distributed imports this submodule itself, after it has defined the store.
        if name == "torch.distributed.rendezvous":
            _narrow_store(sys.modules["torch.distributed"].TCPStore)


if __name__ == "sitecustomize":
    _narrow_sockets(os.environ["SPECFLEET_HOST"])
    sys.meta_path.insert(0, _StoreFinder())

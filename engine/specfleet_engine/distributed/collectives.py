"""Tensor collectives on torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.distributed.channel import RankGroup

_TIMEOUT = timedelta(minutes=10)
"""Long enough for one rank to compile kernels that another has cached. Dead ranks are found by heartbeats instead."""


class Collectives:
    """Implements `ProcessGroup`.

    It makes a group of its own, which leaves torch's default group to a program that embeds the engine.
    """

    def __init__(self, settings: EngineSettings, rank_group: RankGroup, device: torch.device) -> None:
        self.rank = rank_group.rank
        self.size = settings.tensor_parallel
        self.device = device
        if not distributed.is_available() or (device.type == "cuda" and not distributed.is_nccl_available()):
            raise StartupError("tensor parallelism needs a PyTorch built with torch.distributed, and NCCL for GPUs")
        host = rank_group.wait_for_ranks()
        store = self._connect_store(rank_group, host)
        backend: Any = distributed.ProcessGroupNCCL if device.type == "cuda" else distributed.ProcessGroupGloo
        if device.type == "cuda":
            if settings.nodes == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = backend.Options()
        else:
            options = backend._Options()
            options._devices = [backend.create_device(hostname=host)]
            options._threads = 1
        options._timeout = _TIMEOUT
        self._group = backend(store, self.rank, self.size, options)
        self.all_reduce(torch.zeros(1, device=device))  # NCCL connects, and takes its memory, at the first collective

    def all_reduce(self, x: torch.Tensor) -> None:
        if x.is_cpu and self.size > 2:
            # gloo's order of addition depends on a row's index in the batch. Rounding the inputs of quantised matrices
            # magnifies that last bit until speculation changes the output. So the ranks are added in a fixed order.
            parts = x.new_empty(self.size, *x.shape)
            self.all_gather(x.flatten(), parts.flatten())
            x.copy_(parts[0])
            for part in parts[1:]:
                x += part
        elif x.numel():
            self._group.allreduce([x]).wait()

    def all_gather(self, x: torch.Tensor, into: torch.Tensor) -> None:
        if x.numel():
            self._group._allgather_base(into, x).wait()

    def _connect_store(self, rank_group: RankGroup, host: str) -> Any:
        """Returns the key-value store through which the ranks find each other. The leader serves it."""
        is_leader = self.rank == 0
        own_port = None
        descriptor = None
        listener = None
        if is_leader:  # without a socket of ours, the store would listen on every interface
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            own_port = listener.getsockname()[1]
        leader_host, port = rank_group.all_gather_object((host, own_port))[0]
        if listener:
            descriptor = listener.detach()
        return distributed.TCPStore(  # type: ignore[attr-defined]
            leader_host, port, world_size=self.size, is_master=is_leader, timeout=_TIMEOUT, master_listen_fd=descriptor
        )

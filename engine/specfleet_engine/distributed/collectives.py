"""`Peers` on torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.distributed.channel import RankGroup

_TIMEOUT = timedelta(minutes=10)
"""Enough for one rank to compile kernels that another has cached. The links notice a dead rank."""


class Collectives:
    """A group of its own and not torch's default one, so that a program that embeds the engine keeps that."""

    def __init__(self, settings: EngineSettings, rank_group: RankGroup, device: torch.device) -> None:
        self.rank, self.size, self.device = rank_group.rank, settings.tensor_parallel, device
        if not distributed.is_available() or (device.type == "cuda" and not distributed.is_nccl_available()):
            raise StartupError("tensor parallelism needs a PyTorch built with torch.distributed, and NCCL for GPUs")
        host, listener = rank_group.assemble(), None
        if not self.rank:  # the store would otherwise listen on every interface
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, port = rank_group.collect((host, listener and listener.getsockname()[1]))[0]
        TCPStore = distributed.TCPStore  # type: ignore[attr-defined]
        descriptor = listener.detach() if listener else None
        store = TCPStore(address, port, self.size, not self.rank, _TIMEOUT, master_listen_fd=descriptor)
        backend: Any = distributed.ProcessGroupNCCL if device.type == "cuda" else distributed.ProcessGroupGloo
        if device.type == "cuda":
            if settings.nodes == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = backend.Options()
        else:
            options = backend._Options()
            options._devices, options._threads = [backend.create_device(hostname=host)], 1
        options._timeout = _TIMEOUT
        self._group = backend(store, self.rank, self.size, options)
        self.all_reduce(torch.zeros(1, device=device))  # NCCL connects, and takes its memory, at the first exchange

    def all_reduce(self, x: torch.Tensor) -> None:
        if x.is_cpu and self.size > 2:
            # gloo's order of addition depends on a row's place in the batch. Rounding the inputs of quantised
            # matrices magnifies that last bit, until speculation changes the output.
            parts = x.new_empty(self.size, *x.shape)
            self.gather(x.flatten(), parts.flatten())
            x.copy_(parts[0])
            for part in parts[1:]:
                x += part
        elif x.numel():
            self._group.allreduce([x]).wait()

    def gather(self, x: torch.Tensor, into: torch.Tensor) -> None:
        if x.numel():
            self._group._allgather_base(into, x).wait()

"""Copies int64 arrays to and from the GPU, through pinned memory that is allocated once."""

from collections.abc import Callable
from itertools import cycle

import torch

from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.util.arrays import Ints

_IN_FLIGHT = 4
"""How many uploads may be queued before the host waits for the oldest."""


def _pinned(device_info: DeviceInfo, length: int) -> torch.Tensor:
    return torch.empty(length, dtype=torch.int64, pin_memory=device_info.device.type == "cuda")


class _Prefixes(dict[int, torch.Tensor]):
    """Views of a tensor's first 2**n values, by n. Making a view takes about as long as queueing a copy."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __missing__(self, bits: int) -> torch.Tensor:
        self[bits] = self._tensor[: 1 << bits]
        return self[bits]


class UploadBuffer:
    """A GPU buffer that receives each upload in stream order, so that the host can run several passes ahead."""

    def __init__(self, device_info: DeviceInfo, capacity: int) -> None:
        self.buffer = device_info.empty(capacity, dtype=torch.int64).zero_()
        self._prefixes = _Prefixes(self.buffer)
        self._device_info = device_info
        staging = []
        for _ in range(_IN_FLIGHT):
            pinned = _pinned(device_info, capacity)
            copied = torch.cuda.Event() if self.buffer.is_cuda else None
            staging.append((_Prefixes(pinned), pinned.numpy(), copied))
        self._staging = cycle(staging)

    def __call__(self, values: Ints) -> torch.Tensor:
        """Queues a copy of `values` to the start of the buffer, and returns the buffer. What follows them is spoilt."""
        pinned, view, copied = next(self._staging)
        if copied and not copied.query():
            self._device_info.synchronize(copied)
        view[: len(values)] = values
        bits = len(values).bit_length()
        self._prefixes[bits].copy_(pinned[bits], non_blocking=True)
        if copied:
            copied.record()
        return self.buffer


class DownloadBuffer:
    """A GPU buffer that kernels write and the host reads."""

    def __init__(self, device_info: DeviceInfo, capacity: int) -> None:
        self.buffer = device_info.empty(capacity, dtype=torch.int64).zero_()
        self._device_info = device_info
        pinned = _pinned(device_info, capacity)
        self._prefixes = _Prefixes(self.buffer)
        self._pinned_prefixes = _Prefixes(pinned)
        self._view = pinned.numpy()

    def __call__(self, count: int) -> Callable[[], Ints]:
        """Queues a copy of the first `count` values. Returns a function that waits for the GPU, and gives them."""
        self._pinned_prefixes[count.bit_length()].copy_(self._prefixes[count.bit_length()], non_blocking=True)

        def wait() -> Ints:
            self._device_info.synchronize()
            return self._view[:count]

        return wait

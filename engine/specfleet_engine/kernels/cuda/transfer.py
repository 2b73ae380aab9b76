"""Copies int64 arrays to and from the GPU, through pinned memory that is allocated once."""

from array import array
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray

from specfleet_engine.kernels.cuda.device_info import DeviceInfo

_IN_FLIGHT = 4
"""How many uploads may be queued before the host waits for the oldest."""


def _pinned(device_info: DeviceInfo, length: int) -> torch.Tensor:
    return torch.empty(length, dtype=torch.int64, pin_memory=device_info.device.type == "cuda")


class UploadBuffer:
    """A GPU buffer that receives each upload in stream order, so that the host can run several passes ahead."""

    def __init__(self, device_info: DeviceInfo, capacity: int) -> None:
        self.buffer = device_info.empty(capacity, dtype=torch.int64).zero_()
        staging = []
        for _ in range(_IN_FLIGHT):
            pinned = _pinned(device_info, capacity)
            copied = torch.cuda.Event() if self.buffer.is_cuda else None
            staging.append((pinned, pinned.numpy(), copied))
        self._staging = cycle(staging)

    def __call__(self, values: "array[int]") -> torch.Tensor:
        """Queues a copy of `values` to the start of the buffer, and returns the buffer."""
        pinned, view, copied = next(self._staging)
        if copied:
            copied.synchronize()
        view[: len(values)] = values
        self.buffer[: len(values)].copy_(pinned[: len(values)], non_blocking=True)
        if copied:
            copied.record()
        return self.buffer


class DownloadBuffer:
    """A GPU buffer that kernels write and the host reads."""

    def __init__(self, device_info: DeviceInfo, capacity: int) -> None:
        self.buffer = device_info.empty(capacity, dtype=torch.int64).zero_()
        self._device_info = device_info
        self._pinned_buffer = _pinned(device_info, capacity)
        self._view = self._pinned_buffer.numpy()

    def __call__(self, count: int) -> NDArray[np.int64]:
        """Waits for all queued GPU work, and returns the buffer's first `count` values."""
        self._pinned_buffer[:count].copy_(self.buffer[:count], non_blocking=True)
        self._device_info.synchronize()
        return self._view[:count]

"""Words to and from the GPU, through pinned memory that is allocated once."""

from array import array
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray

from specfleet_engine.kernels.cuda.device_info import DeviceInfo

_IN_FLIGHT = 4


def _pinned(device_info: DeviceInfo, words: int) -> torch.Tensor:
    return torch.empty(words, dtype=torch.int64, pin_memory=device_info.device.type == "cuda")


class Upload:
    """`words` takes each upload in its turn among the kernels, so the host can run several passes ahead."""

    def __init__(self, device_info: DeviceInfo, capacity: int) -> None:
        self.words = device_info.empty(capacity, dtype=torch.int64).zero_()
        stages = [_pinned(device_info, capacity) for _ in range(_IN_FLIGHT)]
        self._stages = cycle([(s, s.numpy(), torch.cuda.Event() if self.words.is_cuda else None) for s in stages])

    def __call__(self, words: "array[int]") -> torch.Tensor:
        stage, view, copied = next(self._stages)
        if copied:
            copied.synchronize()
        view[: len(words)] = words
        self.words[: len(words)].copy_(stage[: len(words)], non_blocking=True)
        if copied:
            copied.record()
        return self.words


class Download:
    def __init__(self, device_info: DeviceInfo, capacity: int) -> None:
        self.words, self._stage = device_info.empty(capacity, dtype=torch.int64).zero_(), _pinned(device_info, capacity)
        self._view = self._stage.numpy()

    def __call__(self, count: int) -> NDArray[np.int64]:
        """Waits for all that the GPU has been given."""
        self._stage[:count].copy_(self.words[:count])
        return self._view[:count]

"""Tells the LoRA kernels which adapter each row of a batch has."""

import numpy as np
import torch

from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.transfer import UploadBuffer
from specfleet_engine.kernels.forward_batch import ForwardBatch


class RowAdapters:
    """Each row's LoRA slot, on the GPU. Nothing is uploaded while no batch has an adapter."""

    def __init__(self, device_info: DeviceInfo, max_tokens: int) -> None:
        self._slots = np.zeros((2, max_tokens), np.int64)
        self._upload = UploadBuffer(device_info, self._slots.size)
        self._in_use = False

    def of_rows(self, selected: bool) -> torch.Tensor:
        """Returns the slots of all rows, or of those that `select_logit_rows` keeps. A padding row has slot 0."""
        return self._upload.buffer.view(2, -1)[int(selected)]

    def stage(self, forward_batch: ForwardBatch) -> None:
        if forward_batch.adapters is None and not self._in_use:
            return
        self._in_use = forward_batch.adapters is not None
        self._slots.fill(0)
        if forward_batch.adapters is not None:
            slots = forward_batch.adapters[forward_batch.owners]
            selected = slots[forward_batch.scored_rows()]
            self._slots[0, : len(slots)] = slots
            self._slots[1, : len(selected)] = selected
        self._upload(self._slots.ravel())

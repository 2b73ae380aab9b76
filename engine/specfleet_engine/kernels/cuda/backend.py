"""The entry point of the cuda back end."""

import struct
from array import array
from collections.abc import Callable

import numpy as np
import torch

from specfleet_api.policy import K_LIMIT
from specfleet_engine.kernels import quantised
from specfleet_engine.kernels.cuda import sampling
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.moves import MAX_LAUNCH_MOVES, MoveQueue
from specfleet_engine.kernels.cuda.pages import PageViews, move_slots
from specfleet_engine.kernels.cuda.program import CudaProgram
from specfleet_engine.kernels.cuda.sampling import MAX_TOP_K, ORIGIN, PROBABILITIES, RECORD, SAMPLING_LENGTH, Sampler
from specfleet_engine.kernels.cuda.transfer import DownloadBuffer, UploadBuffer
from specfleet_engine.kernels.forward_batch import Branch, ForwardBatch, SamplingMetadata, TopK
from specfleet_engine.kernels.interface import Forward, KvCache
from specfleet_engine.kernels.quantised import Compact

_SAMPLING_STRUCT = struct.Struct("<ddqQ")
"""A `SamplingMetadata` as the sampling kernels read it."""


class CudaKernels:
    """Implements `Kernels` and `DeviceDrafter` on a GPU, for passes of up to `max_tokens` and `vocabulary` logits."""

    prefill_tokens = 2048
    fast_int8 = True
    cheap_top_k = False

    def __init__(
        self,
        device_info: DeviceInfo,
        max_tokens: int,
        vocabulary: int,
        max_sequences: int | None = None,
        max_launch_moves: int = MAX_LAUNCH_MOVES,
    ) -> None:
        self._max_sequences = max_sequences
        self.name = f"cuda (sm_{device_info.capability})"
        self.device = device_info.device
        self.device_info = device_info
        self.vocabulary = vocabulary
        self._sampler = Sampler(device_info, max_tokens, vocabulary)
        self._upload = UploadBuffer(device_info, max_tokens * SAMPLING_LENGTH.value + 1)
        self._download = DownloadBuffer(device_info, max_tokens * K_LIMIT * RECORD.value)
        self._records = self._download.buffer.view(-1, RECORD.value)
        self._moves = MoveQueue(device_info, max_launch_moves)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return self.device_info.empty(size_bytes, dtype=torch.uint8)

    def pack(self, weight: quantised.Weight, *, int8: bool, gated: bool = False) -> Compact:
        return quantised.to_compact(weight, self.device, int8)

    def stack(self, matrices: list[Compact]) -> Compact:
        return quantised.stack_experts(matrices)

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> CudaProgram:
        # These launches change nothing. They compile their kernels, so that no request waits for that.
        move_slots(self.device_info, PageViews.of(cache), self._upload(array("q", [0, 0])), 1)
        sampling.branch(
            self.device_info, self._upload.buffer, self._records, self._records, sequences=1, beam=0, level=1
        )
        return CudaProgram(
            self.device_info, forward, cache, max_tokens, before_pass=self.flush, max_sequences=self._max_sequences
        )

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        self._sample(logits, sampling_metadata, vocabulary, width, records=self._records)
        return [branch.choices for branch in self._read(len(sampling_metadata), width)]

    def grow(
        self, logits: Callable[[ForwardBatch], torch.Tensor], levels: list[ForwardBatch], vocabulary: int, width: int
    ) -> list[Branch]:
        assert isinstance(logits, CudaProgram)
        previous_records = self._records
        count = 0
        for level, forward_batch in enumerate(levels):
            metadata = logits.stage(forward_batch)
            records = self._records[count:]
            if level:
                sampling.branch(
                    self.device_info,
                    metadata,
                    previous_records,
                    records,
                    sequences=len(forward_batch),
                    beam=len(forward_batch[0].tokens),
                    level=level,
                )
            sampling_metadata = [row for seq_slice in forward_batch for row in seq_slice.sampling_metadata]
            self._sample(logits.run(), sampling_metadata, vocabulary, width, records=records)
            previous_records = records
            count += len(sampling_metadata)
        return self._read(count, width)

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        """Defers the moves until the next pass of any model, so that one launch serves the whole batch."""
        self._moves.add(cache, pages, moves)

    def flush(self) -> None:
        self._moves.flush()

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        self.flush()
        return PageViews.of(cache).read(page)

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        self.flush()
        PageViews.of(cache).write(page, values.to(self.device))

    def _sample(
        self,
        logits: torch.Tensor,
        sampling_metadata: list[SamplingMetadata],
        vocabulary: int,
        width: int,
        records: torch.Tensor,
    ) -> None:
        """Launches the sampler, which writes to `records`. It does not wait for the GPU."""
        on_device = self._upload(array("q", b"".join([_SAMPLING_STRUCT.pack(*row) for row in sampling_metadata])))
        truncate = any(row.temperature and (row.top_p < 1 or row.top_k > 0) for row in sampling_metadata)
        self._sampler(logits, on_device, vocabulary, width, truncate=truncate, records=records)

    def _read(self, rows: int, width: int) -> list[Branch]:
        """Waits for the GPU, and decodes the first `rows` records."""
        records = self._download(rows * RECORD.value).reshape(rows, -1)
        tokens = records[:, :width].tolist()
        probabilities = records.view(np.float64)[:, PROBABILITIES.value : PROBABILITIES.value + width].tolist()
        parents, ranks = np.divmod(records[:, ORIGIN.value], MAX_TOP_K.value)
        return list(map(Branch, parents.tolist(), ranks.tolist(), map(TopK, tokens, probabilities)))
